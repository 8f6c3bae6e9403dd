"""Running a program on the worker's own machine, as part of a login."""

import asyncio
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress

# A message quotes at most so many characters of a program's output.
_QUOTED = 500


class ProgramFailed(Exception):
    """The message says how it failed, and quotes the end of its standard error."""


def last_words(output: bytes | str) -> str:
    """Return the end of what a program or server printed, as one line that can go into a message."""
    text = output if isinstance(output, str) else output.decode(errors="replace")
    return " ".join("".join(c if c.isprintable() else " " for c in text[-4 * _QUOTED :]).split())[-_QUOTED:]


async def _ended(process: subprocess.Popen[bytes]) -> int:
    while (status := process.poll()) is None:
        await asyncio.sleep(0.01)
    return status


async def run(argv: Sequence[str], time_limit: float, env: Mapping[str, str] | None = None) -> str:
    """Return the program's standard output. At the time limit it is killed, with all that it started."""
    # Pipes would stay open for as long as a daemon that the program leaves behind, such as an agent.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        try:
            # uvloop would fork, which stalls a worker in proportion to its memory. `Popen` does not.
            process = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                env={**os.environ, **(env or {})},
                start_new_session=True,  # This also keeps it from prompting on the worker's terminal.
            )
        except OSError as error:
            raise ProgramFailed(f"cannot start {argv[0]}: {error.strerror}") from None
        try:
            status = await asyncio.wait_for(_ended(process), time_limit)
            failure = f"{argv[0]} ended with status {status}" if status else None
        except TimeoutError:
            failure = f"{argv[0]} did not end within {time_limit:g} s"
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await _ended(process)
        out.seek(0)
        err.seek(0)
        if failure:
            raise ProgramFailed(": ".join(filter(None, [failure, last_words(err.read())])))
        return os.fsdecode(out.read())
