"""Plan to move a whole model, and print, list or run that plan. `model/sync/` finds the routes."""
