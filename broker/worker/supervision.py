"""Restarting a service that fails, as when the database or RabbitMQ is away.

A site's services wait out the faults of their cluster themselves.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import TypeVar

import structlog

from broker.amqp.connection import FAULTS
from broker.amqp.topology import OtherDatabase
from broker.backoff import Backoff
from broker.config import ConfigError
from broker.database.engine import DatabaseUnavailable
from broker.database.leases import LeaseLost
from broker.database.schema import Unusable
from broker.database.serials import WentBack

log = structlog.get_logger()

T = TypeVar("T")
# Waiting would not mend these errors, so they end the worker.
FATAL = (OtherDatabase, Unusable, ConfigError)
_EXPECTED = (DatabaseUnavailable, LeaseLost, WentBack, *FAULTS)


def causes(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from causes(inner)
    else:
        yield error


def report(service: str, error: Exception) -> bool:
    """Log why a service stopped, and return whether it was an outage and no fault of the broker's own."""
    found = list(causes(error))
    for cause in found:
        if isinstance(cause, FATAL):
            raise cause from None
    if all(isinstance(cause, _EXPECTED) for cause in found):
        log.warning("interrupted", service=service, cause=f"{type(found[0]).__name__}: {found[0]}")
        return True
    log.error("failed", service=service, exc_info=error)
    return False


async def pause(seconds: float, stop: asyncio.Event) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await stop.wait()


async def retry(service: str, attempt: Callable[[], Awaitable[T]], stop: asyncio.Event) -> T | None:
    """Try until it returns. None if `stop` is set first."""
    backoff = Backoff(0.25, 5)
    while not stop.is_set():
        began = time.monotonic()
        try:
            return await attempt()
        except Exception as error:
            report(service, error)
        if time.monotonic() - began > 30:
            backoff.reset()
        await pause(backoff.next(), stop)
    return None
