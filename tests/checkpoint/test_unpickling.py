"""The inert unpickler, against Python's own and against pickles that are meant to do harm."""

import collections
import os
import pickle
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from planner import PlanError
from planner.checkpoint.budget import Budget
from planner.checkpoint.formats.unpickling.machine import Machine
from planner.checkpoint.formats.unpickling.trees import OPAQUE, Tree
from planner.checkpoint.formats.unpickling.values import FileRange

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(
    SCALARS,
    lambda it: st.lists(it) | st.lists(it).map(tuple) | st.dictionaries(st.text(), it),
    max_leaves=12,
)


def load(raw, limit=2**30, reads=None):
    def read(offset, length):
        if reads is not None:
            reads.append(length)
        return raw[offset : offset + length]

    return Machine(FileRange(read, 0, len(raw), "the file"), Budget(limit)).load()


def leaves(value):
    return dict(Tree("the file", 100, lambda it: False).leaves(value))


@pytest.mark.thorough
@settings(max_examples=60, deadline=None)
@given(VALUES, st.integers(2, 5))
def test_plain_values_are_what_was_pickled(value, protocol):
    assert load(pickle.dumps(value, protocol)) == value


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_pickle_longer_than_the_window(protocol):
    value = collections.OrderedDict((f"é{n}" * (n % 90), [n, n * 1e9]) for n in range(3000))
    value["long"] = "x" * 200_000
    assert load(pickle.dumps(value, protocol)) == value


def test_nothing_is_imported_or_called(tmp_path):
    class Harmful:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    record = load(pickle.dumps(Harmful()))
    assert record.name.endswith(".mkdir") and record.args == (str(tmp_path / "made"),)
    assert load(b"\x80\x02cthis\ns\n.").name == "this.s"
    assert not (tmp_path / "made").exists() and "this" not in sys.modules


def test_byte_strings_stay_in_the_file():
    raw, reads = pickle.dumps([b"\7" * 2**22, "after"]), []
    span, after = load(raw, reads=reads)
    assert raw[span.start : span.start + span.length] == b"\7" * 2**22 and after == "after"
    assert sum(reads) < 2**17


@pytest.mark.parametrize(
    ("raw", "words"),
    [
        (b"cos\nsystem\n.", "not a pickle of protocol 2"),
        (b"\x80\x06N.", "protocol 6"),
        (b"\x80\x04\x8e" + (2**62).to_bytes(8, "little") + b".", "truncated"),
        (b"\x80\x02]K\x01", "truncated"),
        (b"\x80\x02" + b"(" * 2000 + b".", "nests more than"),
        (b"\x80\x02h\x07.", "never made"),
        (b"\x80\x02\x82\x01.", "opcode 0x82"),
        (b"\x80\x02K\x01)R.", "calls 1"),
        (b"\x80\x02K\x01K\x02a.", "as a list"),
        (b"\x80\x02}(K\x01u.", "lacks its operands"),
        (b"\x80\x04\x8c\x01\xff.", "not UTF-8"),
        (b"\x80\x04N" + b"\x94" * 2**17 + b".", "raise --max-memory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_hostile_pickle_is_refused(raw, words):
    with pytest.raises(PlanError, match=words):
        load(raw, limit=2**22)


def test_a_large_memo_index_allocates_nothing():
    assert load(b"\x80\x02K\x05r\xff\xff\xff\xffj\xff\xff\xff\xff.", limit=2**10) == 5


def test_shared_references_are_neither_hashed_nor_walked_to_the_end():
    doubled = b"K\x01q\x00" + b"h\x00\x86q\x00" * 50  # a tuple with 2**50 leaves
    assert leaves(load(b"\x80\x02}" + doubled + b"K\x07s.")) == {"(key 0)": 7}
    with pytest.raises(PlanError, match="swells"):
        leaves(load(b"\x80\x02" + doubled + b"."))


@pytest.mark.parametrize(
    "raw", [b"]q\x00h\x00a", b"}q\x00K\x01h\x00s", b"N" + b"\x85" * 50_000], ids=len
)
def test_cycles_and_deep_values_are_refused(raw):
    with pytest.raises(PlanError, match="nested more than 64"):
        leaves(load(b"\x80\x02" + raw + b"."))


def test_nested_keys_are_joined_by_dots():
    value = {"groups": [{"lr": 0.1, "betas": (0.9, 0.99)}], 3: {}, "set": {1}, "mixed": [1, b"x"]}
    assert leaves(load(pickle.dumps(value))) == {
        "groups.0.lr": 0.1,
        "groups.0.betas": [0.9, 0.99],
        "3": {},
        "set": [1],
        "mixed": OPAQUE,
    }
    with pytest.raises(PlanError, match=r"two values named 'a\.b'"):
        leaves({"a.b": 1, "a": {"b": 2}})
