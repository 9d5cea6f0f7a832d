"""Where checkpoints lie. Nothing else in `planner.checkpoint` touches a disk or a store.

For a path of either kind:
files.py        ask about a path, list a folder, read a small file
descriptors.py  read ranges of large files, with checksums.py, and write new local ones

On a disk:
staging.py      commit a finished folder in one step

In a store, through fsspec:
urls.py         find a URL's driver
store.py        remember listings for the length of one command
fetching.py     read by ranges, merged and several at a time
uploads.py      write in parts
claims.py       commit without a rename
"""
