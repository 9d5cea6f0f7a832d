"""Convert layouts to and from the objects of Paddle, PyTorch and JAX.

Importing a module here never imports its framework; the first call that needs it does.
"""
