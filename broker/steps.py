"""Running long work in steps, so that it never blocks the event loop for long.

The work is a generator that yields wherever others may run. A thread would not do, because the loop would
then wait for the interpreter's lock after each of its system calls.
"""

import asyncio
import time
from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")

# The work runs for `_TURN` seconds, and then sleeps for `_PAUSE`. With `sleep(0)`, other tasks would advance
# by only one `await` each time.
_TURN, _PAUSE = 0.005, 0.002


async def pause() -> None:
    await asyncio.sleep(_PAUSE)


class Turns:
    """Tells a loop when it has run for long enough."""

    def __init__(self) -> None:
        self._ends = time.monotonic() + _TURN

    @property
    def over(self) -> bool:
        return time.monotonic() >= self._ends

    async def pause(self) -> None:
        """Let others run if this turn is over."""
        if self.over:
            await pause()
            self._ends = time.monotonic() + _TURN


async def run(steps: Generator[None, None, T]) -> T:
    """Run the generator to its end, and return what it returns."""
    turns = Turns()
    while True:
        try:
            next(steps)
        except StopIteration as end:
            result: T = end.value
            return result
        if turns.over:
            await turns.pause()
