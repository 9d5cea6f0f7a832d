"""Find cheap plans. `reshard.plan_reshard` is the way in.

docs/internals/search.md shows how the search works, and defines its words: digit, factor, state
and so on.
"""
