"""The largest inputs that are accepted. Past these the answer is a quick refusal."""

MAX_RANKS = 2**22
MAX_RANK_ID = 2**31 - 1  # MPI ranks are C ints
MAX_AXES = 32
MAX_DIMS = 32
MAX_BYTES = 2**60
MAX_BLOCKS = 2**24  # on one dim, split factors included
MAX_TEXT = 2**25  # characters, enough to list the ids of MAX_RANKS ranks
MAX_NESTING = 32
