"""Run jobs on mpi4py, which is imported only when a backend is made."""
