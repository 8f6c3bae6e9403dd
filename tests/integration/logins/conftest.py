"""Login nodes of the sandbox's Slurm cluster, each set up as some centre has it."""

import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from sandbox.sshd import Sshd
from tests.support import QUICK, until


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """No test sees the real user's ssh config, keys or agent."""
    (tmp_path / ".ssh").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    return tmp_path


@pytest.fixture
def centre(servers):
    """`centre(**options)` starts an sshd, and returns it with an account and that account's settings."""
    slurm = servers.cluster("slurm")
    slurm.account  # noqa: B018 (This enrols the user in accounting.)
    with ExitStack() as stack:

        def start(**options):
            directory = servers.box.dir / f"centre-{secrets.token_hex(4)}"
            stack.callback(shutil.rmtree, directory, ignore_errors=True)
            sshd = stack.enter_context(Sshd(directory, slurm.env, **options))
            account = sshd.account()
            table = {"scheduler": "slurm"} | sshd.login_settings(account) | QUICK
            return SimpleNamespace(sshd=sshd, account=account, table=table)

        yield start


@pytest.fixture
async def agent(home, monkeypatch):
    """`agent(key)` adds a key to an agent of the test's own, without the certificate beside it."""
    socket = home / "agent"
    process = subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL)
    await until(socket.exists)
    monkeypatch.setenv("SSH_AUTH_SOCK", str(socket))
    yield lambda key, *options: subprocess.run(
        ["ssh-add", "-q", *options, "-"], input=key.read_bytes(), env=os.environ, check=True
    )
    process.terminate()
    process.wait()
