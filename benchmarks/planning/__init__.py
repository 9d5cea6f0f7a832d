"""Plan quality and planning time, beside DTensor, XLA and Paddle's rule."""
