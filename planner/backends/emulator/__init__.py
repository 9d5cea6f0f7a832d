"""Run all the ranks of a job in one process."""
