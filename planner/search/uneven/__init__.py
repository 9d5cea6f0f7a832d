"""The search for all other pairs: regular steps from each end, and one step to join them."""
