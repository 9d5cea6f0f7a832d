"""Which files a path stands for: the checkpoint in it, its ranks, its config and its tokenizer."""
