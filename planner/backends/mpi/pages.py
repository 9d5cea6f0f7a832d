"""Map a file of shared memory, on huge pages where Linux has them.

numpy puts its own large arrays on huge pages. Without them, copies between shared arrays take up to
a tenth longer than they need to.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os

import numpy as np

from planner.backends.numpy_arrays import HUGE_PAGE, Array, address_of
from planner.program.instructions import BYTE

_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25  # Linux's, which Python does not name


def in_pages(nbytes: int, page: int = mmap.PAGESIZE) -> int:
    """Round a size up to whole pages."""
    return nbytes + -nbytes % page


class FileMap:
    """`length` bytes of a file, from `offset` on. They stay mapped while any view of them lives."""

    def __init__(self, file: int, offset: int, length: int, *, writable: bool) -> None:
        self._file, self._offset, self.length = file, offset, length
        rights = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        # A huge page must start at a round address, and Python cannot ask for one. So take more
        # addresses than are needed, and map the file again over the right part of them.
        self._map = mmap.mmap(file, length + HUGE_PAGE, prot=rights, offset=offset)
        first = address_of(np.frombuffer(self._map, BYTE))
        self.address = in_pages(first, HUGE_PAGE)
        self._skipped = self.address - first
        call = ctypes.CDLL(None, use_errno=True).mmap
        call.restype = ctypes.c_void_p
        call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
        flags = mmap.MAP_SHARED | _MAP_FIXED
        if call(self.address, length, rights, flags, file, offset) != self.address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def view(self, start: int, nbytes: int) -> Array:
        """Return some of the bytes. Every later view of this array keeps it alive."""
        return np.frombuffer(self._map, BYTE, nbytes, self._skipped + start)

    def reserve(self, start: int, nbytes: int) -> None:
        """Give some pages their memory, or raise OSError.

        Left until the first write, a lack of memory would end the process with SIGBUS.
        """
        try:
            if nbytes >= HUGE_PAGE and not start % HUGE_PAGE:
                with contextlib.suppress(OSError):  # before Linux 6.1, or with none to be had
                    self._make_huge(start, nbytes - nbytes % HUGE_PAGE)
            os.posix_fallocate(self._file, self._offset + start, nbytes)
        except BaseException:
            self.release(start, nbytes)
            raise

    def _make_huge(self, start: int, nbytes: int) -> None:
        for at in range(start, start + nbytes, HUGE_PAGE):  # each must grow from a small page
            os.posix_fallocate(self._file, self._offset + at, 1)
        self._map.madvise(_MADV_COLLAPSE, self._skipped + start, nbytes)

    def release(self, start: int, nbytes: int) -> None:
        """Give the memory of some pages back to the system, whoever else has them mapped."""
        with contextlib.suppress(OSError):
            self._map.madvise(mmap.MADV_REMOVE, self._skipped + start, nbytes)
