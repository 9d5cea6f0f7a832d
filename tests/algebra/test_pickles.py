"""A value that was used in one process, and pickled, is the same value in another."""

import os
import pickle
import subprocess
import sys

import placements
from placements import ProcessMesh, parse_layout
from planner import Plan, Topology, plan_reshard
from planner.einsum import plan_einsum
from planner.model import Rules, plan_model


def hashable_values():
    meshes = [ProcessMesh([0]), ProcessMesh([7], ["x"]), ProcessMesh([[3, 1], [0, 2]], ["x", "y"])]
    src, dst = (
        parse_layout(t, mesh=meshes[2], shape=(4, 4), dtype="bf16") for t in ("S0,P", "R,S1")
    )
    alone = parse_layout("R", mesh=meshes[0], shape=(4, 4), dtype="bf16")
    plans = [plan_reshard(src, dst, topology=Topology.preset("h100", 2)), plan_reshard(alone, dst)]
    return [*meshes, src, alone, *src.placements, plans[0].topology, *plans, *plans[1].steps]


def other_values():
    shapes = {"model.norm.weight": ((8,), "float32")}
    a = parse_layout("S1", mesh="x=2", shape=(4, 4))
    ends = [Rules.load(f"llama-fsdp:dp={count}") for count in (1, 2)]
    return [plan_model(shapes, *ends), plan_einsum("ij,jk->ik", a, a)]


def used(value):
    """Fill every cache that the value has."""
    for name in dir(type(value)):
        if type(getattr(type(value), name)).__name__ == "cached_property":
            getattr(value, name)
    if isinstance(value, Plan):
        list(map(used, value.steps))
    return value


def pickled():
    values = hashable_values()
    return pickle.dumps([set(map(used, values)), values, list(map(used, other_values()))])


def test_values_from_another_process():
    script = f"import sys, {__name__} as t; sys.stdout.buffer.write(t.pickled())"
    env = os.environ | {"PYTHONHASHSEED": "12345"}
    as_set, values, others = pickle.loads(
        subprocess.check_output([sys.executable, "-c", script], env=env)
    )
    for theirs, ours in zip(values, hashable_values(), strict=True):
        assert theirs == ours and hash(theirs) == hash(ours) and ours in as_set
    for theirs, ours in zip(others, other_values(), strict=True):
        assert str(theirs) == str(ours)


def test_a_hash_in_a_stored_pickle_is_ignored():
    state = {"shape": (1,), "dim_names": ("d0",), "_ranks": range(1), "_hash": 5}
    mesh = object.__new__(placements.ProcessMesh)
    mesh.__setstate__(state)
    assert mesh in {ProcessMesh([0])}
