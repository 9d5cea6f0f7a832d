"""Read the state of an optimizer that a trainer keeps apart from its model, by parameter."""
