"""A long-lived shell on a login node, which runs one script after another.

Because the shell is kept, a script does not wait for a new channel, the login's profile or the `setup` line.
"""

import asyncio
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import resources
from shlex import quote

import asyncssh
from msgspec import Struct

from broker import steps
from broker.ssh.login import SshError
from broker.ssh.programs import last_words

# We wait this much longer than a script's time limit, because the script and its answer have to travel.
_SLACK = 15
# A script that can stop between its steps is asked to, with SIGURG, after this long.
SOFT_LIMIT = 5
KILLED = 137
_LARGE = 4 * 1024**2

# Each request is a line with a size and a command, and then a script of that size, which the command finds in
# $hb_text. `head` reads the script in blocks, where bash itself would read it one byte at a time.
_LOOP = 'while read -r hb_size hb_line && hb_text=$(command head -c "$hb_size"); do eval "$hb_line"; done'


def start_command(first: str = ":") -> str:
    """Return the command that replaces a login's shell, whether sh, csh or zsh, with our request loop.

    bash is preferred because dash drops exported functions, such as `module`, from the environment.
    """
    loop = quote(f"{first}; {_LOOP}")
    return f"test -x /bin/bash && exec /bin/bash --norc -c {loop} || exec /bin/sh -c {loop}"


# With -p, bash hands the login's functions and BASH_ENV on to what it starts, but does not use them itself.
_INTERPRETER = "${BASH:-/bin/sh} ${BASH:+--norc -p}"
# bash handles text much faster in this locale. The variable is not exported, so commands keep their own.
_BYTES = ": ${LC_ALL=C}"
# `hb_put TEXT` prints a text of several lines as it is. bash's printf makes a system call for each line, and
# its echo does not. Only bash, with an echo that leaves backslashes alone, answers this `shopt` with 1.
_PUT = (
    "shopt -q xpg_echo 2>/dev/null; "
    'case $? in 1) hb_put() { echo -n "$1"; } ;; *) hb_put() { printf %s "$1"; } ;; esac'
)
# This prints a script's gathered output and passes its status on, with no fork.
_PRINT = 'hb_print() { echo; hb_put "$hb_text"; echo; return "$1"; }'


@cache
def remote_file(path: str) -> str:
    """Return a shell script of this package, given a path such as `spool/scripts/submit.sh`."""
    return resources.files("broker").joinpath(path).read_text()


@cache
def remote_code(path: str) -> str:
    """Return the script without its comments, which would only cost time on every call."""
    return "".join(line for line in remote_file(path).splitlines(True) if not line.lstrip().startswith("#"))


class ShellRefused(SshError):
    """The login works, but something else ran in place of our shell."""


class Frame(Struct, frozen=True):
    """One part of a script's output, which the script began with `say KIND FIELD...`."""

    kind: str
    fields: list[str]
    body: bytes

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")


def _frames(received: bytearray, mark: bytes) -> Iterator[Frame]:
    """The frames between the marks. A poll's answer may have 50 MB, so each body is copied only once."""
    start = received.find(mark)
    while (end := received.find(mark, start + len(mark))) >= 0:
        newline = received.find(b"\n", start + len(mark), end + 1)
        kind, *fields = received[start + len(mark) : newline].decode(errors="replace").split(" ")
        yield Frame(kind, fields, bytes(memoryview(received)[newline + 1 : end]))
        start = end


class Answer(Struct, frozen=True):
    frames: list[Frame]
    status: int

    def of(self, kind: str) -> list[Frame]:
        return [frame for frame in self.frames if frame.kind == kind]


class Shell(asyncssh.SSHClientSession[bytes]):
    def __init__(self) -> None:
        self.opened = time.monotonic()
        self.usable = True
        # Set if the login's profile could not be read. Such a shell follows jobs, but must submit none.
        self.profile_problem: str | None = None
        self.sh_is_bash = True
        # Whether a submit under dash could differ from one that the user types into bash.
        self.needs_bash = True
        self._received = bytearray()
        self._errors = b""
        # Until the first answer, this collects the standard output. Later output may hold secrets.
        self._greeting: bytes | None = b""
        self._cut_off = False
        self._end = b""
        self._answered: asyncio.Future[None] | None = None

    def connection_made(self, chan: asyncssh.SSHClientChannel[bytes]) -> None:
        self._channel = chan

    def data_received(self, data: bytes, datatype: asyncssh.DataType) -> None:
        if datatype == asyncssh.EXTENDED_DATA_STDERR:
            self._errors = (self._errors + data)[-1000:]
            return
        if self._greeting is not None:
            self._greeting = (self._greeting + data)[-1000:]
        if self._answered and not self._answered.done():
            self._received += data
            if self._received.find(self._end, -len(data) - len(self._end)) >= 0:
                self._answered.set_result(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self.usable, self._cut_off = False, exc is not None
        if self._answered and not self._answered.done():
            cause = exc or self._errors.decode(errors="replace").strip() or "no cause given"
            self._answered.set_exception(SshError(f"the connection or its shell was closed: {cause}"))

    def close(self) -> None:
        self.usable = False
        self._channel.close()

    async def run(
        self, script: str, time_limit: float, *, in_one_piece: bool = False, prefer_sh: bool = False
    ) -> Answer:
        """Run a script that is killed, with all it started, at the time limit. Then its status is KILLED.

        With `in_one_piece`, the output is sent when the script ends. Otherwise each small write is a packet.
        With `prefer_sh` it runs under dash, if that is /bin/sh. dash is quicker, but if `needs_bash` is
        set, such a script must start none of the site's own commands.
        """
        soft = min(SOFT_LIMIT, time_limit / 2)
        limits = f"-s URG -k {time_limit - soft:.3f} {soft:.3f}"
        interpreter = "/bin/sh" if prefer_sh and not self.sh_is_bash else _INTERPRETER
        reading = f"command timeout {limits} {interpreter} -c '{_BYTES}; . /dev/stdin'"
        timed = f'{{ {{ {_BYTES}; hb_put "$hb_text"; }} | {reading}; }} 2>/dev/null'
        if in_one_piece:
            timed = f"{_PRINT}; hb_text=$({timed}); hb_print $?"
        return await self._exchange(f"{_PUT}; {timed}", script, time_limit)

    async def configure(self, script: str, time_limit: float, then: str = ":") -> Answer:
        """Run a script in the shell itself, so that what it exports lasts. `then` runs after the answer."""
        return await self._exchange('eval "$hb_text"', script, time_limit, then)

    async def converse(self, text: str, end: str, time_limit: float) -> bytearray:
        """Write to whatever reads the channel, and return all that is printed up to the text `end`."""
        if not self.usable:
            cause = self._errors.decode(errors="replace").strip()
            raise SshError(f"the connection was closed{f': {cause}' if cause else ''}")
        self._end = end.encode()
        self._answered = asyncio.get_running_loop().create_future()
        try:
            # If the other end has closed, its last output and `connection_lost` are still to come.
            with suppress(BrokenPipeError):
                self._channel.write(text.encode())
            async with asyncio.timeout(time_limit):
                await self._answered
        except BaseException as error:
            self.close()  # Its late output would otherwise be taken for the next script's answer.
            if isinstance(error, OSError):
                raise SshError(f"the login node gave no answer: {str(error) or 'timed out'}") from None
            raise
        received, self._received = self._received, bytearray()
        return received

    async def _exchange(self, command: str, script: str, time_limit: float, then: str = ":") -> Answer:
        key = secrets.token_hex(8)
        # The braces make a script that arrives cut short a syntax error, so that none of it runs.
        text = f"{{\nhb_key={key}\n{_PUT}\n{remote_code('ssh/scripts/frames.sh')}{script}\n}} </dev/null"
        ending = quote(rf"\n{key} status %s\n\n{key} over\n")
        request = f'{len(text.encode())} {command}; printf {ending} "$?"; {then}\n{text}'
        try:
            received = await self.converse(request, f"\n{key} over\n", time_limit + _SLACK)
        except SshError as error:
            raise self._refusal(key) or error from None
        self._greeting = None
        frames = list(_frames(received, f"\n{key} ".encode()))
        if len(received) > _LARGE:
            del received
            await steps.pause()  # Other services get a turn before the caller decodes this large answer.
        return Answer(frames[:-1], int(frames[-1].fields[0]))

    def _refusal(self, key: str) -> ShellRefused | None:
        """If our shell never ran, return an error that quotes what ran instead."""
        if self._greeting is None or self._cut_off or f"\n{key} ".encode() in self._received:
            return None
        words, status = last_words(self._greeting + b" " + self._errors), self._channel.get_exit_status()
        if not words and status is None:
            return None
        return ShellRefused(
            "the login works, but the broker's shell was not started, as happens with a forced command; "
            + (
                f"the login node said: {words}"
                if words
                else f"it printed nothing, and its status was {status}"
            )
        )
