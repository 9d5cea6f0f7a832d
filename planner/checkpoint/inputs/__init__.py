"""Open what a user gives, check it against its model, and choose, name and cast its tensors."""
