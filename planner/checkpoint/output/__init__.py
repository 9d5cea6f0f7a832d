"""Write a converted checkpoint, a slab at a time.

interface.py   what every writer offers, and what it writes to
writers.py     safetensors: whole tensors, shards by layouts, and ranks' arrays by stored forms
streaming.py   the buffers that pass tensors from the input to a writer's files
"""
