"""The search for all other pairs: the shortest path through waypoints, on real cut points."""
