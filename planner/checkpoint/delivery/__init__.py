"""Bring a writer's files to a local folder or a store, from one process or from many.

ranks.py    the processes that work together, and that fail together
sharing.py  that they were all asked for the same conversion
dealing.py  which of them writes which file, and what each will read
debts.py    the checksums that no process could finish from its own reads
steps.py    the order of it all: write, check, and commit
"""
