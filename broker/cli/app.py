"""The entry point. It runs a command, and turns each way of failing into a message and an exit status."""

import io
import os
import signal
import sys
from typing import NoReturn

from cyclopts import CycloptsError

from broker import config
from broker.cli import parser
from broker.cli.arguments import options
from broker.messages.states import Refusal


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _run()
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes standard output as it exits, and would report the broken pipe again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    sys.exit(status)


def _attach_script_arguments(words: list[str]) -> list[str]:
    """Turn `--arg --help` into `--arg=--help`, so that cyclopts does not take it for its own option."""
    rest = iter(words)
    return [
        f"--arg={value}" if word == "--arg" and (value := next(rest, None)) is not None else word
        for word in rest
    ]


def _run() -> int:
    words = _attach_script_arguments(sys.argv[1:])
    try:
        return int(parser.build(words).meta(words) or 0)
    except (CycloptsError, config.ConfigError, options.UsageError) as error:
        return _fail(str(error), options.USAGE_ERROR)
    except Refusal as refusal:
        return _fail(refusal.message, options.exit_status(refusal))
    except Exception as error:
        from broker.client import ClientError

        if not isinstance(error, ClientError):
            raise
        return _fail(str(error), os.EX_UNAVAILABLE)


def _fail(message: str, status: int) -> int:
    from broker.cli.render import output

    output.error(message)
    return status
