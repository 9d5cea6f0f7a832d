"""The arrays that the ranks of one system hold, as rules make them from logical tensors.

both_ways.py    the way in: from tensors to arrays, and back
model.py        `StoredModel`, the arrays of each rank
by_rules.py     how some rules make each array, and what they refuse
fusing.py       where each part of a fused array lies on a rank
flat.py         flat buffers, and tensors that they cut inside a row
recognition.py  which tensors are in the arrays that ranks hold
whole_shapes.py the shapes of those tensors
"""
