"""What steps cost in time and memory, and the least that any plan could cost."""
