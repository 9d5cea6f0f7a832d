"""Write a converted checkpoint, a slab at a time.

interface.py    what every writer offers, and what it writes to
writers.py      safetensors: whole tensors, shards by layouts, and ranks' arrays by stored forms
streaming.py    the buffers that pass tensors from the input to a writer's files
targets.py      the layouts or the rules that a caller asks for
huggingface.py  the names, the config and the files that transformers loads
trainers/       the formats of --as
torch_files/    the zips and the pickles of torch.save, which those are made of
"""
