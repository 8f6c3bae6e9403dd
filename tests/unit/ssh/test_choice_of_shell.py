"""A batch is left to dash only where that submits just as bash would."""

import os

import pytest

from broker.ssh import environment
from tests.support.local_pool import LocalShell

WRAPPER = "printf '{}exit 0\\n' >submit; chmod +x submit; PATH=$PWD:$PATH"
LOGINS = {
    "a program": ("", "cat", False),
    "a wrapper": (WRAPPER.format("#!/bin/bash\\n"), "submit", False),
    "a wrapper with no first line": (WRAPPER.format(""), "submit", True),
    "no such command": ("", "submit", True),
    "an executor that names none": ("", "", True),
    "an exported function": ("module() { :; }; export -f module", "cat", True),
    "a tilde in the path": ('PATH="~/bin:$PATH"', "cat", True),
}


@pytest.mark.parametrize(("setup", "command", "needs_bash"), LOGINS.values(), ids=LOGINS)
async def test_bash_is_kept_where_the_login_relies_on_it(tmp_path, monkeypatch, setup, command, needs_bash):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if not name.isidentifier()]:
        monkeypatch.delenv(name)
    await environment.prepare(shell := LocalShell(), setup, f"hb_submit_command={command}", 30, None)
    assert shell.needs_bash is needs_bash
