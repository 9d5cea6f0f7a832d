"""Benchmarks on the ranks of a Paddle job."""
