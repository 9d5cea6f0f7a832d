"""Pictures of who holds what: `grid` finds the cells, `terminal` and `svg` draw them."""
