"""Slices, rolls, pads and windows along a cut dim, for which ranks swap only their edges.

`patchwork` says where each element of such a result comes from, `exchange` works out who sends
what along one dim, and `assembly` prices that and runs it. `blocks` lays one part on another.
"""
