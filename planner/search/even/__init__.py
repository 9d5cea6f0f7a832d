"""The search for pairs whose cuts all divide exactly, on one mesh: A* over states of digits."""
