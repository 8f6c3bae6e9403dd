"""Retries for the calls that must outlast an outage: waits, followed logs, and streams that catch up."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from broker.client.errors import NoAnswer, Unreachable
from broker.messages.states import Code, Refusal

T = TypeVar("T")


def pauses() -> Iterator[float]:
    """Yield the seconds to wait between attempts. They vary, so that clients do not all return at once."""
    pause = 0.05
    while True:
        yield pause * random.uniform(0.5, 1)
        pause = min(pause * 2, 2)


async def until_answered(ask: Callable[[], Awaitable[T]]) -> T:
    """Ask until RabbitMQ, a worker and whatever it depends on are back."""
    pause = pauses()
    while True:
        try:
            return await ask()
        except (NoAnswer, Unreachable):
            pass
        except Refusal as refusal:
            if refusal.code != Code.UNAVAILABLE:
                raise
        await asyncio.sleep(next(pause))
