"""Read pickles as data: nothing that a file names is ever imported or called."""
