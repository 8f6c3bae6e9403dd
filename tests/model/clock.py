"""An event loop whose clock jumps to the next timer, so that waiting takes no real time."""

import asyncio
import itertools
import selectors
import time

_START = 1_800_000_000
# Each turn of the loop takes a moment, as it does on a real clock.
_TICK = 1e-4


class _Clock(selectors.SelectSelector):
    now = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits for another, and none for a timer"
        self.now += timeout + _TICK
        return []


class _Task(asyncio.Task):
    """A task whose hash is its number, so that a seed always gives the same order of cancellation.

    A task group cancels its tasks in the order of a set, which would otherwise follow their addresses.
    """

    def __init__(self, coroutine, number, **options):
        self._number = number
        super().__init__(coroutine, **options)

    def __hash__(self):
        return self._number


def virtual_loop(monkeypatch):
    """Return a new loop, and make `time.time` and `time.monotonic` follow its clock."""
    clock = _Clock()
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    monkeypatch.setattr(time, "time", lambda: _START + clock.now)
    loop, numbers = asyncio.SelectorEventLoop(clock), itertools.count()
    loop.set_task_factory(lambda loop, work, **options: _Task(work, next(numbers), loop=loop, **options))
    return loop
