"""A worker's log: JSON lines on standard error, or plain lines when that is a terminal."""

import logging
import sys

import msgspec
import structlog
from structlog.typing import EventDict, Processor


def configure(level: str) -> None:
    shared: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", key="time"),
        structlog.processors.format_exc_info,  # never with local variables, which hold requests and URLs
        _without_blanks,
    ]
    render: Processor = lambda _logger, _method, entry: msgspec.json.encode(entry, enc_hook=str).decode()  # noqa: E731
    if sys.stderr.isatty():
        # With `repr`, no text from a user or a cluster can act on the terminal.
        render = structlog.dev.ConsoleRenderer(
            timestamp_key="time", repr_native_str=True, exception_formatter=structlog.dev.plain_traceback
        )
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


def _without_blanks(_logger: object, _method: str, entry: EventDict) -> EventDict:
    return {key: value for key, value in entry.items() if value is not None}
