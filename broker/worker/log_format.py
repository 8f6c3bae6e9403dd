"""A worker's log: JSON lines on standard error, or plain lines when that is a terminal."""

import json
import logging
import re
import sys

import structlog
from structlog.typing import EventDict, Processor

_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_ENCODER = json.JSONEncoder(separators=(",", ":"), default=str)


def configure(level: str) -> None:
    shared: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", key="time"),
        # This shows no local variables, which would hold requests and URLs.
        structlog.processors.format_exc_info,
        _tidy,
    ]
    render = _for_terminals() if sys.stderr.isatty() else _as_json
    structlog.configure(
        processors=[*shared, render],
        wrapper_class=structlog.make_filtering_bound_logger(level.upper()),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    handler = logging.StreamHandler()
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processor=render, foreign_pre_chain=shared))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    quieten_libraries()


def quieten_libraries() -> None:
    """These repeat, with tracebacks and URLs, the outages that the broker reports itself."""
    for library in ("aiormq", "aio_pika", "sqlalchemy.pool"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    logging.getLogger("asyncio").addFilter(_is_worth_logging)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drop asyncio's reports of errors in two libraries' background tasks, which only repeat an outage.

    SQLAlchemy closes a broken connection in a task of its own, and aio-pika connects in one. If the caller is
    cancelled, nobody awaits that task, so asyncio logs its error.
    """
    message, error = record.getMessage(), record.exc_info and record.exc_info[1]
    if "ConnectionContext" in message:
        return not isinstance(error, ConnectionError)
    return "_terminate_graceful_close()" not in message


def _tidy(_logger: object, _method: str, entry: EventDict) -> EventDict:
    """Each line starts alike, and leaves out what is not known."""
    first = {key: entry[key] for key in ("time", "level", "event")}
    return first | {key: value for key, value in entry.items() if value is not None}


def _as_json(_logger: object, _method: str, entry: EventDict) -> str:
    # In ASCII, so that nothing in it can act on the terminal of someone who reads the file.
    return _ENCODER.encode(entry)


def _for_terminals() -> Processor:
    console = structlog.dev.ConsoleRenderer(
        timestamp_key="time",
        pad_event_to=16,
        sort_keys=False,
        repr_native_str=True,
        exception_formatter=structlog.dev.plain_traceback,
    )

    def render(logger: object, method: str, entry: EventDict) -> str:
        # Values go through `repr`. These two do not, and may quote a user or a cluster.
        for key in entry.keys() & {"event", "exception"}:
            entry[key] = _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", str(entry[key]))
        return console(logger, method, entry)

    return render
