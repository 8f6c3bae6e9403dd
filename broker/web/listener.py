"""Serving an aiohttp application on the address that a setting gives."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError

from broker.config import ConfigError


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs malformed HTTP as an error and quotes the line, which may hold a token."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


@asynccontextmanager
async def listening(app: web.Application, setting: str, address: str) -> AsyncIterator[None]:
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    # A handler is cancelled when its caller goes away, which stops its query and frees its stream.
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.2, handler_cancellation=True)
    await runner.setup()
    host, _, port = address.rpartition(":")
    try:
        try:
            await web.TCPSite(runner, host.strip("[]") or None, int(port), backlog=1024).start()
        except (OSError, OverflowError) as error:
            raise ConfigError(f"{setting}: {error}") from None
        yield
    finally:
        await runner.cleanup()
