"""Bytes become text in the encodings and line endings that the manual lists."""

import pytest

from planner import PlanError
from planner.files import read_text


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"", ""),
        (b"7", "7"),
        (b"7\r", "7\n"),
        (b"\xc3\xa9", "\xe9"),
        (b"a\rb\r\nc\n", "a\nb\nc\n"),
        (b"\xef\xbb\xbf", ""),
        (b"\xef\xbb\xbfa\r\n", "a\n"),
        (b"\xff\xfe", ""),
        (b"\xff\xfea\0\r\0\n\0", "a\n"),
        (b"\xfe\xff\0a\0\r", "a\n"),
        (b"\0\0\0\0a rotated log", "\0\0\0\0a rotated log"),
    ],
)
def test_text(tmp_path, data, text):
    (tmp_path / "file").write_bytes(data)
    assert read_text(tmp_path / "file", "notes") == text


def test_another_encoding_is_refused(tmp_path):
    (tmp_path / "file").write_bytes("caf\xe9 ".encode("cp1252"))
    with pytest.raises(PlanError, match=r"not UTF-8 text \(byte 3\)"):
        read_text(tmp_path / "file", "notes")
