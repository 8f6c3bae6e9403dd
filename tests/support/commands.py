"""Running `hpc-broker` from a test."""

import asyncio
import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

import pytest

from broker import config
from broker.cli import app
from broker.worker.main import Worker
from broker.worker.supervision import FATAL
from tests.support.rig import toml


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


def write_config(directory, **settings):
    file = directory / "broker.toml"
    file.write_text("".join(f"{key} = {toml(value)}\n" for key, value in settings.items()))
    return file


async def command(config_file, *words):
    """In this process, one at a time: starting Python and its libraries would take most of the time."""

    def run():
        streams = [io.TextIOWrapper(io.BytesIO(), write_through=True) for _ in range(2)]
        argv = ["hpc-broker", "--config", str(config_file), *words]
        with redirect_stdout(streams[0]), redirect_stderr(streams[1]), mock.patch.object(sys, "argv", argv):
            try:
                app.main()
            except SystemExit as stop:
                return Result(stop.code, *(stream.buffer.getvalue().decode() for stream in streams))

    return await asyncio.to_thread(run)


async def refusal_to_start(config_file):
    """Why a worker will not start with these settings."""
    with pytest.raises(FATAL) as raised:
        await asyncio.wait_for(Worker(config.load(config_file)).run(), 60)
    return str(raised.value)


async def process(config_file, *words):
    """As a process, for tests of all that it prints."""
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "broker.cli", "--config", str(config_file), *words),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    out, err = await child.communicate()
    return Result(child.returncode, out.decode(), err.decode())
