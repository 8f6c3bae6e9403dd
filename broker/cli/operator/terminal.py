"""Showing an SSH server's prompts to an operator, and reading the answers."""

import sys
import termios
from collections.abc import Iterator
from contextlib import contextmanager

from broker.cli.arguments import options
from broker.cli.render import output
from broker.cli.terminal import read_line
from broker.ssh.authentication import Challenge


async def ask(challenge: Challenge) -> list[str]:
    """Each answer is a line of standard input, so a password manager can supply them through a pipe."""
    for line in challenge.instructions.splitlines():
        output.note(line)
    answers = []
    for prompt in challenge.prompts:
        hidden = sys.stdin.isatty() and not prompt.echo
        with _echo_off(hidden):
            # As in `ssh`, the host's name comes first, so that a jump host cannot pose as the login node.
            text = output.clean(f"({challenge.host}) {prompt.text}".replace("\r\n", "\n"), layout=True)
            print(text, end="", file=sys.stderr, flush=True)
            try:
                typed = await read_line()
            finally:
                if hidden or not sys.stdin.isatty():
                    print(file=sys.stderr)
        if not typed:
            raise options.UsageError("standard input ended before the prompt was answered")
        answers.append(typed.decode("utf-8-sig", "replace").rstrip("\r\n"))
    return answers


@contextmanager
def _echo_off(wanted: bool) -> Iterator[None]:
    if not wanted:
        yield
        return
    before = termios.tcgetattr(sys.stdin)
    termios.tcsetattr(sys.stdin, termios.TCSADRAIN, [*before[:3], before[3] & ~termios.ECHO, *before[4:]])
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)
