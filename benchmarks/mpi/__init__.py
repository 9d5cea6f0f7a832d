"""Benchmarks of the MPI backend. Each module starts its own ranks."""
