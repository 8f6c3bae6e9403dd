"""A long-lived `sh` on a login node, which runs one script after another.

Keeping it spares each script a channel, a login shell's start-up files and the site's `setup` line.
"""

import asyncio
import secrets
import time
from functools import cache
from importlib import resources
from shlex import quote

import asyncssh
from msgspec import Struct

from broker.executors.login import LinkError

# Beyond the remote time limit, for the script to travel and the answer to come back.
_SLACK = 15
# A script that can stop between its steps is asked to, with SIGURG, after this long.
SOFT_LIMIT = 5
KILLED = 137
_GATHER = """hb_gather() { hb_out=$("$@"); hb_status=$?; printf '%s\\n' "$hb_out"; return "$hb_status"; }"""


@cache
def remote_file(name: str) -> str:
    return resources.files("broker.executors").joinpath("remote", name).read_text()


@cache
def remote_code(name: str) -> str:
    """The file without its comments, which would only cost time on every call."""
    return "".join(line for line in remote_file(name).splitlines(True) if not line.lstrip().startswith("#"))


class Frame(Struct, frozen=True):
    kind: str
    fields: list[str]
    body: bytes

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")


class Answer(Struct, frozen=True):
    frames: list[Frame]
    status: int

    def of(self, kind: str) -> list[Frame]:
        return [frame for frame in self.frames if frame.kind == kind]


class Shell(asyncssh.SSHClientSession[bytes]):
    def __init__(self) -> None:
        self.opened = time.monotonic()
        self.usable = True
        self._received = bytearray()
        self._errors = b""
        self._end = b""
        self._answered: asyncio.Future[None] | None = None

    def connection_made(self, chan: asyncssh.SSHClientChannel[bytes]) -> None:
        self._channel = chan

    def data_received(self, data: bytes, datatype: asyncssh.DataType) -> None:
        if datatype == asyncssh.EXTENDED_DATA_STDERR:
            self._errors = (self._errors + data)[-1000:]
        elif self._answered and not self._answered.done():
            self._received += data
            if self._received.find(self._end, -len(data) - len(self._end)) >= 0:
                self._answered.set_result(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self.usable = False
        if self._answered and not self._answered.done():
            cause = exc or self._errors.decode(errors="replace").strip() or "no cause given"
            self._answered.set_exception(LinkError(f"the connection or its shell was closed: {cause}"))

    def close(self) -> None:
        self.usable = False
        self._channel.close()

    async def run(self, script: str, time_limit: float, *, in_one_piece: bool = False) -> Answer:
        """Run a script that is killed, with all it started, at the time limit. Then its status is KILLED.

        `in_one_piece` is for text that is printed bit by bit, where each bit would be a packet to decrypt.
        """
        key = secrets.token_hex(8)
        soft = min(SOFT_LIMIT, time_limit / 2)
        # Old versions of dash lose a byte after a partial match of the delimiter, so it starts oddly.
        end = f"\x1f{key}"
        timed = f"timeout -s URG -k {time_limit - soft:.3f} {soft:.3f} sh 2>/dev/null <<'{end}'"
        if in_one_piece:
            timed = f"{_GATHER}\nhb_gather {timed}"
        return await self._exchange(
            key, f"{timed}\n{{\n{self._framed(key, script)}\n}} </dev/null\n{end}", time_limit
        )

    async def run_builtins(self, script: str, time_limit: float) -> Answer:
        """Run a script that cannot hang on the scheduler, for the price of one fork."""
        key = secrets.token_hex(8)
        return await self._exchange(
            key, f"(\n{self._framed(key, script)}\n) </dev/null 2>/dev/null", time_limit
        )

    async def configure(self, script: str, time_limit: float) -> Answer:
        """Run a script in the shell itself, so that what it exports lasts."""
        key = secrets.token_hex(8)
        return await self._exchange(key, f"{{\n{self._framed(key, script)}\n}} </dev/null", time_limit)

    @staticmethod
    def _framed(key: str, script: str) -> str:
        return f"key={key}\n{remote_code('frames.sh')}{script}"

    async def _exchange(self, key: str, command: str, time_limit: float) -> Answer:
        if not self.usable:
            raise LinkError("the connection was closed")
        self._end = f"\n{key} over\n".encode()
        self._answered = asyncio.get_running_loop().create_future()
        # One compound command: if it arrives cut short it is a syntax error, and none of it runs.
        ending = quote(rf"\n{key} status %s\n\n{key} over\n")
        try:
            self._channel.write(f'{{ {command}\nprintf {ending} "$?"; }}\n'.encode())
            async with asyncio.timeout(time_limit + _SLACK):
                await self._answered
        except BaseException as error:
            self.close()  # whatever it prints from now on belongs to nobody
            if isinstance(error, OSError):
                raise LinkError(f"the login node gave no answer: {str(error) or 'timed out'}") from None
            raise
        received, self._received = self._received, bytearray()
        frames = []
        for piece in bytes(received).split(f"\n{key} ".encode())[1:-1]:
            head, _, body = piece.partition(b"\n")
            kind, *fields = head.decode(errors="replace").split(" ")
            frames.append(Frame(kind, fields, body))
        return Answer(frames[:-1], int(frames[-1].fields[0]))
