"""Sending a request's signal exactly once, or saying that nobody can tell whether it went."""

import re
from collections.abc import Sequence
from shlex import join

from broker.executors.interface import RunCommand
from broker.messages.states import Code, Refusal
from broker.spool.directory import suffix
from broker.ssh.shell import remote_code

# With these words the scheduler may have acted, and only its answer went missing.
_NO_ANSWER = re.compile(r"timed? ?out|Zero Bytes|Communication \w+ failure|Connection reset|Unexpected", re.I)
_KILLED = 124
_NOT_INSTALLED = ("126", "127")


def by_file(uid: str, index: int | None, start: int, signal: str) -> str:
    """The line that leaves a signal for the wrapper of one start of a job or task."""
    return join(["post", uid, f"signals{suffix(index)}.{start}", signal])


async def send(run: RunCommand, uid: str, request: int, lines: Sequence[str]) -> None:
    """Run a line for each running task, unless they have been run for this request before.

    Raises a Refusal unless the signal is known to have been sent.
    """
    call = join(["signal_once", uid, str(request), join(["each_of", *lines])])
    output = await run(f"{remote_code('spool/scripts/signal.sh')}{call}")
    status, _, words = output.stdout.strip().partition(" ")
    killed = status.isdecimal() and int(status) >= _KILLED and status not in _NOT_INSTALLED
    if not status.isdecimal() or killed or _NO_ANSWER.search(words):
        cause = words[-2000:] or "the command that sends it was cut off"
        raise Refusal(Code.UNCERTAIN, f"the signal may or may not have been sent: {cause}")
    if status != "0":
        raise Refusal(Code.CONFLICT, words[-2000:] or f"exit status {status}")
