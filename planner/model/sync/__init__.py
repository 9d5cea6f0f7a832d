"""Move every tensor of a model at once, so that the busiest rank moves as few bytes as it can.

Say that ranks 0 and 1 each hold all of a 100-byte model, and ranks 2 and 3 each want all of it.
The modules take that through these stages:

    flows          Join all the bytes that have the same holders and the same targets. Here there
                   is one flow: 100 bytes, from {0, 1} to {2, 3}.
    routes         Choose a sender for each byte: 0 sends to 2, and 1 sends to 3. With only one
                   holder, it could send each target half, and the targets swap their halves.
    phases         Pack all that one rank sends another into buckets, one message for each round.
    best_schedule  Try several routings, and keep the cheapest.

`reductions` handles tensors with a Partial, which take ordinary plans. `bounds` has the figures
that a plan is compared with. `balance` and `rank_sets` are tools for the others.

A model may use any rank ids, so arrays here are indexed by *seat*: a rank's index in the sorted
list of the model's ranks. On ranks 4, 5 and 9, rank 9 has seat 2.
docs/internals/search.md has the glossary.
"""
