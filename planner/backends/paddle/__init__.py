"""Run jobs on Paddle's tensors. Paddle is imported only when a backend is made."""
