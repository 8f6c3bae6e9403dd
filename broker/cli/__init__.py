"""The command line: it parses arguments, calls the client or the worker, and prints."""

import gc
from typing import NoReturn


def main() -> NoReturn:
    # Most commands spend their time importing, and what imports create is never garbage. Looking for
    # garbage in it, at start-up and again at exit, would add a quarter or more to a short command.
    gc.set_threshold(100_000)
    from broker.cli import app

    try:
        app.main()
    finally:
        gc.freeze()
