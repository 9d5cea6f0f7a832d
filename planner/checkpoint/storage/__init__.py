"""Where checkpoints lie. Nothing else in `planner.checkpoint` touches the operating system.

files.py        ask about a path, list a folder, read or write a small file
descriptors.py  read ranges of large files, with checksums.py, and write new ones
staging.py      commit a finished folder in one step
"""
