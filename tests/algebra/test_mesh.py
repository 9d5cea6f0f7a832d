import pickle

import numpy as np
import pytest

from placements import PlacementError, ProcessMesh

MESH = ProcessMesh([[[7, 1], [2, 9]], [[4, 5], [0, 3]]], dim_names=["x", "y", "z"])


def test_describes_itself():
    assert (MESH.shape, MESH.ndim, MESH.size) == ((2, 2, 2), 3, 8)
    assert MESH.process_ids == (7, 1, 2, 9, 4, 5, 0, 3)
    assert MESH.get_dim_size("y") == MESH.get_dim_size(1) == 2
    assert MESH.coords(9) == (0, 1, 1)
    assert 9 in MESH and 8 not in MESH
    assert ProcessMesh.from_shape((2, 3)).dim_names == ("d0", "d1")


def test_is_a_value():
    same = ProcessMesh(np.arange(4, dtype=np.uint8).reshape(2, 2), ["x", "y"])
    mesh = ProcessMesh.from_shape({"x": 2, "y": 2})
    assert same == mesh == pickle.loads(pickle.dumps(mesh)) and hash(same) == hash(mesh)
    assert mesh != ProcessMesh([[0, 2], [1, 3]], ["x", "y"])
    mesh.mesh[0, 0] = 9
    assert mesh.process_ids == (0, 1, 2, 3)
    with pytest.raises(AttributeError):
        mesh.shape = (4,)


def test_sub_meshes():
    assert MESH[1] == ProcessMesh([[4, 5], [0, 3]], ["y", "z"])
    assert MESH[:, -1] == ProcessMesh([[2, 9], [0, 3]], ["x", "z"])
    assert MESH[0:1, 0] == ProcessMesh([[7, 1]], ["x", "z"])
    assert MESH[0, 1, 1].process_ids == (9,)
    assert MESH.get_mesh_with_dim("z").process_ids == (7, 2, 4, 0, 1, 9, 5, 3)
    assert MESH.get_mesh_with_dim("z", 1) == ProcessMesh([[1, 9], [5, 3]], ["x", "y"])


def test_groups():
    assert MESH.groups("y") == ((7, 2), (1, 9), (4, 0), (5, 3))
    assert MESH.groups("z", "x") == MESH.groups([2, 0]) == ((7, 4, 1, 5), (2, 0, 9, 3))


def test_split_axis():
    mesh = ProcessMesh.from_shape({"dp": 2, "tp": 8}).split_axis("tp", {"kv": 4, "rep": 2})
    assert mesh == ProcessMesh.from_shape({"dp": 2, "kv": 4, "rep": 2})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ProcessMesh([0, 1, 1]), "rank 1 is repeated"),
        (lambda: ProcessMesh([[0, 1], [2]]), "equally long"),
        (lambda: ProcessMesh([0.0, 1.0]), "integer rank ids"),
        (lambda: ProcessMesh([-1, 0]), "not -1"),
        (lambda: ProcessMesh([]), "at least 1"),
        (lambda: ProcessMesh({"x": 2}), "from_shape"),
        (lambda: ProcessMesh([[0, 1]], ["x", "x"]), "'x' is used twice"),
        (lambda: ProcessMesh([0, 1], ["x", "y"]), "has 1 axes"),
        (lambda: ProcessMesh([[0, 1]], "xy"), "list or tuple"),
        (lambda: ProcessMesh.from_shape({"x": 10**12}), "past the limit"),
        (lambda: ProcessMesh.from_shape({"x": True}), "integer"),
        (lambda: ProcessMesh.from_shape([2], ranks=[0, 1, 2]), "needs 2 ranks"),
        (lambda: MESH.get_dim_size("w"), r"no axis 'w'.*'x', 'y', 'z'"),
        (lambda: MESH[2], "out of range for axis 'x'"),
        (lambda: MESH.groups("x", 0), "twice"),
        (lambda: MESH.coords(8), "rank 8 is not in"),
        (lambda: MESH.split_axis("x", {"a": 3}), "multiply to 3"),
        (lambda: MESH.split_axis("x", {"y": 2}), "used twice"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(PlacementError, match=message):
        make()
