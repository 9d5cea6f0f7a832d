"""The Plan value, its JSON and its printout, and the plans that frameworks use today."""
