"""How the worker's log looks."""

import logging
import os
import pty
import re
import subprocess
import sys

import pytest

from broker.worker.log_format import _is_worth_logging


def test_on_a_terminal_the_log_is_plain_lines_that_cannot_act_on_it():
    code = """
import logging, structlog
from broker.worker import log_format
log_format.configure("info")
structlog.get_logger().info("job failed", job="run-42", detail="\\x1b[2J\\nforged", native_id=None)
logging.getLogger("library").warning("banner: \\x1b[2J")
try:
    raise ValueError("\\x1b[2J")
except ValueError:
    structlog.get_logger().exception("failed")
"""
    master, terminal = pty.openpty()
    subprocess.run([sys.executable, "-c", code], stderr=terminal, check=True)
    os.close(terminal)
    with open(master, "rb", buffering=0) as screen:
        shown = re.sub(r"\x1b\[\d+m", "", screen.read(65536).decode())
    assert "\x1b" not in shown
    first, second, *rest = shown.splitlines()
    assert re.fullmatch(r"\S+Z \[info *\] job failed +job='run-42' detail='\\x1b\[2J\\nforged'", first)
    assert "banner" in second
    assert rest[-1] == "ValueError: \\x1b[2J"


@pytest.mark.parametrize(("error", "logged"), [(ConnectionResetError(), False), (KeyError(), True)])
def test_a_connection_attempt_that_was_cancelled_is_logged_only_if_it_met_a_bug(error, logged):
    message = "Task exception was never retrieved\nfuture: <Task coro=<<ConnectionContext ...>()>"
    record = logging.makeLogRecord({"msg": message, "exc_info": (type(error), error, None)})
    assert _is_worth_logging(record) is logged
