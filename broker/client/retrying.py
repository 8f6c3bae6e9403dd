"""Retries for the calls that must outlast an outage: waits, followed logs, and streams that catch up."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from broker.client.connection import pauses
from broker.client.errors import NoAnswer, Unreachable
from broker.messages.states import Code, Refusal

T = TypeVar("T")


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
