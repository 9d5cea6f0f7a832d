"""Describe a cluster from what its owner has: the output of nccl-tests and of nvidia-smi."""
