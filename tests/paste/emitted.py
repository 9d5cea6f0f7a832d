"""Run the code of `reshard plan --emit`, and ask the framework itself who holds what.

    python -m tests.paste.emitted paddle|torch|jax

What the framework then prints is pasted back. Each framework needs a process of its own.
"""

import contextlib
import io
import math
import random
import sys

import numpy as np

from placements import PlacementError, parse_layout
from planner.cli import run
from tests.support import oracle, problems

RANKS = 12


def numbered(shape):
    return np.arange(math.prod(shape), dtype="float32").reshape(shape)


def expected(layout):
    """Return each rank's shard of the numbered tensor, from the oracle."""
    whole = numbered(layout.shape)
    return {
        rank: whole[np.ix_(*[np.array(i, int) for i in oracle.indices(layout, coords)])]
        for rank, coords in oracle.coordinates(layout.mesh).items()
    }


def partial_ops(layout):
    return [p.op for p in layout.placements if p.is_partial()]


def in_jax(mesh, sharding, layout):
    import jax

    whole = numbered(layout.shape)
    tiles = jax.sharding.NamedSharding(mesh, jax.P(*sharding.spec.partitions))
    shards = {d.id: whole[index] for d, index in tiles.devices_indices_map(layout.shape).items()}
    ids = [device.id for device in mesh.devices.flat]
    own = ",".join(f"{n}={size}" for n, size in mesh.shape.items()) + f"@{ids}"
    printed = [sharding, sharding.spec, sharding._to_xla_hlo_sharding(layout.ndim)]
    # JAX 0.12 lowers unreduced axes to extra dims, so they have no Shardy sharding of their own.
    if not (sharding.spec.unreduced and hasattr(jax.sharding, "UnreducedKind")):
        with jax._src.interpreters.mlir.make_ir_context():
            printed.append(str(sharding._to_sdy_sharding(layout.ndim).build({})))
    return shards, ["sum"] * len(sharding.spec.unreduced), own, printed


def in_torch(mesh, placements, layout):
    import torch
    from torch.distributed.tensor import Shard
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    whole = torch.from_numpy(numbered(layout.shape))
    # A DTensor takes strided shards for an order of axes, if they spell one.
    cuts = list(enumerate(placements))
    order = DTensorSpec._maybe_convert_StridedShard_to_shard_order(tuple(placements), mesh)
    if order is not None:
        cuts = [(axis, Shard(it.tensor_dim)) for it in order for axis in it.mesh_dims]
    shards = {}
    for coords in np.ndindex(*mesh.shape):
        local = whole
        for axis, placement in cuts:
            if hasattr(placement, "dim"):
                pieces, _ = placement._split_tensor(local, mesh.shape[axis], with_padding=False)
                local = pieces[coords[axis]]
        shards[int(mesh.mesh[coords])] = local.numpy()
    meta = TensorMeta(whole.shape, whole.stride(), getattr(torch, layout.dtype.name))
    spec = DTensorSpec(mesh, tuple(placements), meta)
    names = {"product": "prod", "bor": "any", "band": "all"}
    ops = [names.get(p.reduce_op, p.reduce_op) for p in placements if p.is_partial()]
    own = f"ProcessMesh({mesh.mesh.tolist()}, dim_names={list(mesh.mesh_dim_names)})"
    return shards, ops, own, [str(spec), repr(spec), placements]


def in_paddle(mesh, placements, layout):
    """Paddle cuts a tensor only in a running job, so its objects are read back instead."""
    from planner.interop.paddle import from_placements

    theirs = from_placements(mesh, placements, shape=layout.shape, dtype=layout.dtype)
    return expected(theirs), partial_ops(theirs), str(mesh), [placements]


def start(framework):
    if framework == "jax":
        import jax

        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", RANKS)
    if framework == "torch":
        import torch.distributed as dist
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    return {"jax": in_jax, "torch": in_torch, "paddle": in_paddle}[framework]


def emitted(framework, src, dst):
    """Return the command's output, or None if it refuses with the framework's reason."""
    flags = {"mesh": src.mesh, "dst-mesh": dst.mesh, "shape": src.shape, "dtype": src.dtype.name}
    flags |= {"src": src, "dst": dst, "emit": framework}
    out, error = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(error):
        status = run(["plan", *(f"--{flag}={value}" for flag, value in flags.items())])
    assert status == 0 or (status == 2 and "cannot express" in error.getvalue()), error.getvalue()
    return None if status else out.getvalue()


def main(framework):
    ask, rng = start(framework), random.Random(0)
    ran = refused = pasted = 0
    while ran < 150:
        src, dst = problems.pair(rng, RANKS)
        if not src.nbytes or (code := emitted(framework, src, dst)) is None:
            refused += bool(src.nbytes)
            continue
        names = {}
        exec(code, names)
        assert names["shape"] == src.shape
        for side, layout in (("src", src), ("dst", dst)):
            mesh = names["mesh" if "mesh" in names else f"{side}_mesh"]
            shards, ops, own, printed = ask(mesh, names[side], layout)
            wanted = expected(layout)
            assert shards.keys() == wanted.keys(), code
            assert all(np.array_equal(shards[rank], wanted[rank]) for rank in wanted), code
            assert set(ops) == set(partial_ops(layout)), code
            for text in map(str, printed):
                try:
                    back = parse_layout(text, mesh=own, shape=layout.shape, dtype=layout.dtype)
                except PlacementError as error:
                    raise AssertionError(f"{text} on {own}") from error
                assert back.equivalent(layout), (text, own, layout)
                pasted += 1
        ran += 1
    print(f"{framework}: ran {ran} pairs, refused {refused}, pasted back {pasted} printouts")


if __name__ == "__main__":
    main(sys.argv[1])
