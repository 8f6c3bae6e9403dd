"""`hpc-broker` with 2 GB of address space. It logs its event loop's stalls.

A stall is logged if it is the longest so far, or is longer than 100 ms.

A stall is the CPU time that the loop's thread spends between two turns of a timer, which other load on the
machine does not change. The log says where the thread was meanwhile.
"""

import asyncio
import resource
import sys
import threading
import time
import traceback
from collections import Counter

import structlog

from broker.cli import app
from broker.worker import main

STALLED = "the event loop stalled"
_MEMORY = 2 * 10**9
_TICK = 0.005
_ALWAYS_LOGGED = 0.1
_places = []


def _sample(thread):
    while True:
        time.sleep(0.02)
        frames = traceback.walk_stack(sys._current_frames()[thread])
        ours = [frame.f_code.co_qualname for frame, _ in frames if "/broker/" in frame.f_code.co_filename]
        _places.append(" < ".join(ours[:3]))


async def _watch():
    threading.Thread(target=_sample, args=[threading.get_ident()], daemon=True).start()
    longest = 0
    while True:
        _places.clear()
        began = time.thread_time()
        await asyncio.sleep(_TICK)
        if (spent := time.thread_time() - began) > min(longest, _ALWAYS_LOGGED):
            longest = max(longest, spent)
            places = Counter(_places.copy()).most_common(4)
            structlog.get_logger().info(STALLED, ms=round(1000 * spent), places=places)


async def _run(*arguments, run=main.run):
    watching = asyncio.create_task(_watch())
    try:
        await run(*arguments)
    finally:
        watching.cancel()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    main.run = _run
    app.main()
