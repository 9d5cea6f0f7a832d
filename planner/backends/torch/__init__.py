"""Run jobs on torch.distributed, which is imported only when a backend is made."""
