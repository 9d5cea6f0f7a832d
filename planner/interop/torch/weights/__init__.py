"""Whole state dicts of live tensors: sync them between ranks, and fill them from files."""
