"""Reading spans of jobs' output on the login node, many to a call."""

from collections.abc import Sequence
from shlex import join

from msgspec import Struct

from broker.jobs.log_pieces import Span
from broker.spool.directory import Spool, suffix
from broker.ssh.login import SshError
from broker.ssh.shell import KILLED, remote_code


class Wanted(Struct, frozen=True):
    uid: str
    index: int | None
    stream: str
    offset: int | None  # None asks for the file's last bytes.
    length: int
    ending: str = ""  # What a retry has added to the file's name.


async def read(spool: Spool, wanted: Sequence[Wanted], seconds: float) -> dict[Wanted, Span | None]:
    """Read in order for at most that long, and leave out the rest. A file that cannot be read gives None."""
    lines = (f"{_line(number, one)}; say read {number}" for number, one in enumerate(wanted))
    answer = await spool.call_for(seconds, [remote_code("spool/scripts/logs.sh"), *lines])
    spans: dict[Wanted, Span | None] = {wanted[int(frame.fields[0])]: None for frame in answer.of("read")}
    if len(spans) < len(wanted) and answer.status != KILLED:
        raise SshError(f"a command on the login node did not finish (status {answer.status})")
    for frame in answer.of("piece"):
        number, size, offset, count = map(int, frame.fields)
        if wanted[number] in spans and (frame.body or count <= 0):
            spans[wanted[number]] = Span(offset, frame.body, size)
    return spans


def _line(number: int, one: Wanted) -> str:
    offset = "" if one.offset is None else str(one.offset)
    return join(
        ["read_log", str(number), one.uid, suffix(one.index), one.stream, offset, str(one.length), one.ending]
    )
