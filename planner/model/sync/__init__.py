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

The modules use these words:

    seat        A rank's index among the model's sorted ranks. On ranks 4, 5 and 9, rank 9 has
                seat 2. A model may use any rank ids, so arrays here are indexed by seat.
    flow        All the bytes, of any tensors, that one set of seats holds and another set wants,
                laid end to end.
    byte range  A run of a flow's bytes, with one sender and one receiver.
    stripe      A share of what a set of seats wants, which enters each node through one seat, its
                gateway. If two nodes of two ranks all want 100 bytes, there are two stripes of 50.
    phase       Byte ranges that may all travel at once. Up to three run in turn: from the holders,
                relayed to other nodes, and passed on inside each node.
"""
