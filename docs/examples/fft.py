"""A 3-D FFT on pencils: a rank holds whole lines along one dim, and a reshard turns them.

reshard launch -n 4 docs/examples/fft.py
mpiexec -n 2 python docs/examples/fft.py
"""

import math

import numpy as np

import planner.spmd as dist

SHAPE = (12, 10, 9)  # no dim needs to divide among the ranks
# For each dim, a layout that keeps it whole. Only one mesh axis moves from each to the next.
PENCILS = {2: "[row, column, None]", 1: "[row, None, column]", 0: "[None, row, column]"}

dist.init_parallel_env()
size = dist.get_world_size()
rows = max(n for n in range(1, math.isqrt(size) + 1) if size % n == 0)
mesh = dist.ProcessMesh.from_shape({"row": rows, "column": size // rows})


def transform(tensor, along, dims):
    """Apply a 1-D transform along each of these dims in turn."""
    for dim in dims:
        tensor = dist.reshard(tensor, mesh, PENCILS[dim])
        tensor = dist.DistTensor(along(tensor.local, axis=dim), tensor.layout)
    return tensor


rng = np.random.default_rng(0)  # the same on every rank
field = rng.normal(size=SHAPE) + 1j * rng.normal(size=SHAPE)

spectrum = transform(dist.shard_tensor(field, mesh, PENCILS[2]), np.fft.fft, (2, 1, 0))
back = transform(spectrum, np.fft.ifft, (0, 1, 2))

np.testing.assert_allclose(dist.unshard_dtensor(spectrum), np.fft.fftn(field), rtol=0, atol=1e-10)
np.testing.assert_allclose(dist.unshard_dtensor(back), field, rtol=0, atol=1e-10)
if dist.get_rank() == 0:
    print(f"the FFT on mesh {mesh} equals numpy's")
