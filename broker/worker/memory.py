"""How a worker's process manages memory."""

import ctypes
import gc

_M_ARENA_MAX = -8


def configure() -> None:
    # A batch makes thousands of short-lived objects, so garbage is collected less often than by default. What
    # has been imported is never garbage, so it is frozen to keep the collector from scanning it.
    gc.freeze()
    gc.set_threshold(20_000)
    # glibc gives each thread a heap of its own, and each would keep the file parts that passed through it.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
