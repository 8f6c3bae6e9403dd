"""The command line: it parses arguments, calls the client or the worker, and prints."""

from broker.cli.app import main

__all__ = ["main"]
