"""Reading scripts' result values, and the words of launches that failed, many to a call."""

from collections.abc import Sequence
from shlex import join

from msgspec import Struct

from broker.messages.events import MAX_RESULT_BYTES
from broker.spool.directory import Spool, suffix
from broker.ssh.shell import remote_code


class Found(Struct):
    """Each of these is keyed by the position in the request."""

    values: dict[int, bytes]
    failures: dict[int, str]


async def read(spool: Spool, starts: Sequence[tuple[str, int | None, int]]) -> Found:
    """Each start is an allocation's uid, a task's index and the start's number. Raises SshError."""
    lines = (
        join(["read_value", str(number), uid, suffix(index), str(start), str(MAX_RESULT_BYTES + 1)])
        for number, (uid, index, start) in enumerate(starts)
    )
    answer = await spool.call([remote_code("spool/scripts/values.sh"), "require_spool", *lines])
    unread = {frame.fields[0] for frame in answer.of("unread")}
    return Found(
        {int(frame.fields[0]): frame.body for frame in answer.of("value") if frame.fields[0] not in unread},
        {int(frame.fields[0]): frame.text for frame in answer.of("failure")},
    )
