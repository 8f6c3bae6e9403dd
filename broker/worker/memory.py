"""How a worker's process manages memory."""

import ctypes
import gc

_M_ARENA_MAX = -8


def configure() -> None:
    # A batch makes thousands of objects that live for moments, and no collection needs to look at modules.
    gc.freeze()
    gc.set_threshold(20_000)
    # glibc gives each thread a heap of its own, and each would keep the file parts that passed through it.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
