"""Reading spans of jobs' output on the login node, many to a call."""

from collections.abc import Sequence
from shlex import join

from msgspec import Struct

from broker.jobs.log_pieces import Span
from broker.spool.directory import Spool, suffix
from broker.ssh.shell import remote_code


class Wanted(Struct, frozen=True):
    uid: str
    index: int | None
    stream: str
    offset: int | None  # None for the file's last bytes
    length: int


async def read(spool: Spool, wanted: Sequence[Wanted]) -> dict[Wanted, Span]:
    """A file that is missing or cannot be read is left out. Raises LinkError."""
    answer = await spool.call(
        [remote_code("spool/scripts/logs.sh"), *(_line(*numbered) for numbered in enumerate(wanted))]
    )
    spans = {}
    for frame in answer.of("piece"):
        number, size, offset, count = map(int, frame.fields)
        if frame.body or count <= 0:
            spans[wanted[number]] = Span(offset, frame.body, size)
    return spans


def _line(number: int, one: Wanted) -> str:
    offset = "" if one.offset is None else str(one.offset)
    return join(["read_log", str(number), one.uid, suffix(one.index), one.stream, offset, str(one.length)])
