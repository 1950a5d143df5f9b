"""Tunes glibc's heap for training on a CPU, where each step takes and frees one huge buffer."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_SMALL_OBJECT_ROOM = 1 << 30


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Stops glibc from handing large buffers back to the kernel, only to fault them in again each step."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.mallopt(_M_ARENA_MAX, 1)


def make_room_for_small_objects() -> None:
    """Leaves a gap of untouched addresses, which glibc fills before it uses the top of the heap.

    Without it, what a compilation leaves behind splits the step's buffer, and each shape takes a new one.
    """
    if libc := _glibc():
        libc.malloc.restype = ctypes.c_void_p
        size = ctypes.c_size_t(_SMALL_OBJECT_ROOM)
        gap, fence = (ctypes.c_void_p(libc.malloc(size)) for _ in range(2))
        libc.realloc(fence, ctypes.c_size_t(1))  # It shrinks in place, and keeps the gap off the top.
        libc.free(gap)
