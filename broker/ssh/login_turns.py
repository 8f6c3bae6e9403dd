"""Keeping a worker from opening the shells of all its logins on one login node at the same moment.

By default sshd drops connections once ten are still logging in, and each profile takes CPU time there.
"""

import asyncio
from collections.abc import AsyncIterator, Hashable
from contextlib import ExitStack, asynccontextmanager
from weakref import WeakValueDictionary

AT_ONCE = 8
# A login that is still under way after this many seconds passes its turn to the next one and carries on, so
# that a login which hangs does not hold up the others.
LONGEST_TURN = 5

# A semaphore lasts while some login holds it or waits for it.
_turns: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()


@asynccontextmanager
async def turn(node: Hashable) -> AsyncIterator[None]:
    turns = _turns.setdefault(node, asyncio.Semaphore(AT_ONCE))
    await turns.acquire()
    with ExitStack() as held:
        held.callback(turns.release)
        held.callback(asyncio.get_running_loop().call_later(LONGEST_TURN, held.close).cancel)
        yield
