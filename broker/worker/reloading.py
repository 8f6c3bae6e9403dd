"""Noticing that the settings file has changed, and having the worker take it up."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import structlog

from broker import config, metrics
from broker.config import Config, ConfigError, changes
from broker.database.engine import DatabaseUnavailable

log = structlog.get_logger()

# The file is read by its name each time. Unlike notifications, that works whichever way it was replaced: in
# place, by a rename, or as Kubernetes does it, by swapping a link to a folder above it.
_INTERVAL = 1
# A file that was refused is tried again this often, because the cause may lie outside it.
_RETRY_INTERVAL = 30


class Reloader:
    """`apply` raises a ConfigError, and changes nothing, if the settings cannot be used."""

    def __init__(
        self, file: Path | None, running: Config, apply: Callable[[Config], Awaitable[None]]
    ) -> None:
        self._file, self._running, self._apply = file, running, apply
        self._error: str | None = None
        self._unapplied: list[str] = []

    @property
    def problem(self) -> str | None:
        """Why the worker's settings are not those of the file, if they are not."""
        if self._error:
            return f"the settings file was not taken up: {self._error}"
        return f"a restart is needed to take up {', '.join(self._unapplied)}" if self._unapplied else None

    async def run(self) -> None:
        file = self._file
        if file is None or not file.is_file():  # A pipe cannot be read twice.
            return
        last: bytes | None = None
        tried: list[bytes | None] = []
        retry_at = math.inf
        while True:
            await asyncio.sleep(_INTERVAL)
            # A half-written file may be valid as far as it goes, so it must first stay the same.
            before, last = last, await asyncio.to_thread(_content, file)
            if last == before and (tried != [last] or time.monotonic() >= retry_at):
                tried = [last] if await self._reload(file, last) else []
                retry_at = time.monotonic() + _RETRY_INTERVAL if self._error else math.inf

    async def _reload(self, file: Path, content: bytes | None) -> bool:
        """Returns False if it has to be tried again at once."""
        reported = self.problem
        try:
            read = await asyncio.to_thread(config.load, file)
            if await asyncio.to_thread(_content, file) != content:
                return False
            wanted, unapplied = changes.live_part(self._running, read)
            # An empty `[operators]` is equal to a missing one, but only the former gives callers roles.
            if wanted != self._running or wanted.has_roles != self._running.has_roles:
                await self._apply(wanted)
                self._running = wanted
                metrics.SETTINGS_RELOADS.inc()
                log.info("settings reloaded", file=str(file))
            self._error, self._unapplied = None, unapplied
        except DatabaseUnavailable:
            return False
        except ConfigError as error:
            self._error = str(error)
        except Exception as error:
            log.exception("could not reload the settings")
            self._error = f"the broker failed on it with {type(error).__name__}"
        metrics.SETTINGS_ERROR.set(bool(self._error))
        metrics.SETTINGS_NEED_RESTART.set(bool(self._unapplied))
        if self.problem and self.problem != reported:
            log.warning("settings not in force", cause=self.problem)
        return True


def _content(file: Path) -> bytes | None:
    try:
        return file.read_bytes()
    except OSError:
        return None  # If this lasts, loading the file reports the cause.
