"""Write a converted checkpoint, a slab at a time."""
