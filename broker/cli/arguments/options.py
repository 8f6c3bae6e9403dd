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

MISTAKE = 2
_STATUSES: dict[str, int] = {Code.INVALID: MISTAKE, Code.UNAVAILABLE: os.EX_UNAVAILABLE}

Json = Annotated[bool, Parameter(name="--json", help="Print JSON, for programs.")]


class UsageError(Exception):
    """Something that the user must mend in the command, or in a file that it names."""


class Chosen(NamedTuple):
    config: Path | None
    tenant: str
    reply_timeout: float


chosen: ContextVar[Chosen] = ContextVar("chosen")


def exit_status(refusal: Refusal) -> int:
    return _STATUSES.get(refusal.code, 1)


def settings() -> config.Config:
    return config.load(chosen.get().config)


def connect() -> "Client":
    """To be entered with `async with`."""
    from broker.client import Client  # the AMQP libraries would double the time that --help takes

    # They log a traceback for each lost connection, which the client then mends or reports.
    for library in ("aio_pika", "aiormq"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    loaded, choice = settings(), chosen.get()
    return Client(loaded.amqp_url, choice.tenant, loaded.namespace, timeout=choice.reply_timeout)
