"""What every command shares: the settings and tenant chosen on the command line, and a client for them."""

import logging
import os
from contextvars import ContextVar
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
    tenant: str
    reply_timeout: float


shared: ContextVar[SharedOptions] = ContextVar("shared")


def exit_status(refusal: Refusal) -> int:
    return _STATUSES.get(refusal.code, 1)


def settings() -> config.Config:
    return config.load(shared.get().config)


def connect() -> "Client":
    """Return a client for the chosen settings and tenant. Enter it with `async with`."""
    from broker.client import Client  # Imported late, because `--help` does not need it.

    # These libraries log a traceback for each lost connection. The client reconnects, or reports it itself.
    for library in ("aio_pika", "aiormq"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    loaded, choice = settings(), shared.get()
    return Client(loaded.amqp_url, choice.tenant, loaded.namespace, timeout=choice.reply_timeout)
