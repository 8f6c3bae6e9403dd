"""What every command shares: the settings and tenant chosen on the command line, and a client for them."""

import logging
import os
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from cyclopts import Parameter

from broker import config
from broker.messages.states import Code, Refusal

if TYPE_CHECKING:
    from broker.client import Client

USAGE_ERROR = 2
_STATUSES: dict[str, int] = {Code.INVALID: USAGE_ERROR, Code.UNAVAILABLE: os.EX_UNAVAILABLE}

Json = Annotated[bool, Parameter(name="--json", help="Print JSON, for programs.")]


class UsageError(Exception):
    """A mistake in the command, or in a file that it names."""


class SharedOptions(NamedTuple):
    """The options that every command takes."""

    config: Path | None
    tenant: str | None
    reply_timeout: float
    url: str | None = None
    token_file: Path | None = None


shared: ContextVar[SharedOptions] = ContextVar("shared")


def exit_status(refusal: Refusal) -> int:
    return _STATUSES.get(refusal.code, 1)


def settings() -> config.Config:
    return config.load(shared.get().config)


def _read_token(file: Path) -> str:
    """The file is read for each call, so that a long wait picks up a renewed token."""
    try:
        return file.read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise UsageError(f"--token-file: {file}: {error.strerror}") from None


def connect() -> "Client":
    """Return a client for the chosen settings and tenant. Enter it with `async with`."""
    from broker.client import Client  # Imported late, because `--help` does not need it.

    # These libraries log a traceback for each lost connection. The client reconnects, or reports it itself.
    for library in ("aio_pika", "aiormq"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    choice = shared.get()
    if choice.url:
        token = partial(_read_token, choice.token_file) if choice.token_file else None
        return Client(url=choice.url, token=token, tenant=choice.tenant, timeout=choice.reply_timeout)
    loaded = settings()
    return Client(loaded.amqp_url, choice.tenant, loaded.namespace, timeout=choice.reply_timeout)
