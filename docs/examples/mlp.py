"""A tensor-parallel MLP: a split embedding, a column-split layer, then a row-split layer.

reshard launch -n 4 docs/examples/mlp.py
mpiexec -n 2 python docs/examples/mlp.py
"""

import numpy as np

import planner.spmd as dist

VOCABULARY, WIDTH, HIDDEN, TOKENS = 101, 16, 66, 10  # none needs to divide among the ranks

dist.init_parallel_env()
rank = dist.get_rank()
mesh = dist.ProcessMesh(range(dist.get_world_size()), dim_names=["tp"])

rng = np.random.default_rng(0)  # the same on every rank
tokens = rng.integers(VOCABULARY, size=TOKENS)
table = rng.normal(size=(VOCABULARY, WIDTH))
w1, b1 = rng.normal(size=(WIDTH, HIDDEN)), rng.normal(size=HIDDEN)
w2, b2 = rng.normal(size=(HIDDEN, WIDTH)), rng.normal(size=WIDTH)


def embed(tokens, table):
    """Each rank looks up the tokens that it has rows for, and leaves zeros for the rest."""
    rows = np.zeros((len(tokens), WIDTH))
    for start, stop in table.layout.owned(rank)[0]:  # one run of rows, or none
        mine = (start <= tokens) & (tokens < stop)
        rows[mine] = table.local[tokens[mine] - start]
    addends = dist.dtensor_from_local(rows, mesh, [dist.Partial()])
    return dist.reshard(addends, mesh, [dist.Replicate()])


def column_linear(x, weight, bias):
    """Each rank makes its own columns of the result, with no message."""
    y = x @ weight
    return dist.DistTensor(y.local + bias.local, y.layout)


def row_linear(x, weight, bias):
    """The product is a Partial. The bias goes on after the sum, or it would count once a rank."""
    y = dist.reshard(x @ weight, mesh, [dist.Replicate()])
    return dist.DistTensor(y.local + bias.local, y.layout)


def relu(x):
    return dist.DistTensor(np.maximum(x.local, 0), x.layout)


def place(array, placement):
    return dist.shard_tensor(array, mesh, [placement])


x = embed(tokens, place(table, dist.Shard(0)))
hidden = relu(column_linear(x, place(w1, dist.Shard(1)), place(b1, dist.Shard(0))))
y = row_linear(hidden, place(w2, dist.Shard(0)), place(b2, dist.Replicate()))

expected = np.maximum(table[tokens] @ w1 + b1, 0) @ w2 + b2
np.testing.assert_allclose(y.local, expected, rtol=0, atol=1e-10)
if rank == 0:
    print(f"the MLP on mesh {mesh} equals numpy's")
