"""`logs`."""

import asyncio
import base64
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec
from cyclopts import Parameter, validators

from broker.cli.arguments import options, values
from broker.cli.arguments.descriptions import described
from broker.cli.render import output
from broker.messages.replies import Log
from broker.messages.requests import MAX_LOG_BYTES, Logs
from broker.messages.states import Refusal

if TYPE_CHECKING:
    from broker.client import Client

Stream = Literal["stdout", "stderr"]


async def logs(
    *job_ids: values.JobId,
    follow: Annotated[bool, Parameter(alias="-f")] = False,
    stderr: bool = False,
    index: Annotated[int | None, Parameter(metavar="N"), described(Logs, "index")] = None,
    attempt: Annotated[int | None, Parameter(metavar="N"), described(Logs, "attempt")] = None,
    lines: Annotated[
        int | None, Parameter(alias=("--tail", "-n"), metavar="N", validator=validators.Number(gte=1))
    ] = None,
    json: options.Json = False,
) -> int:
    """Print the output of jobs, while they run or after.

    Parameters
    ----------
    job_ids
        The jobs. If there are several, a heading names each.
    follow
        Go on until the jobs have ended.
    stderr
        Standard error instead.
    lines
        Start with the last so many lines.
    """
    stream: Stream = "stderr" if stderr else "stdout"
    if not job_ids:
        raise options.UsageError("give a job id; `hpc-broker list` shows the jobs")
    wanted = list(dict.fromkeys(job_ids))
    printer = _Printer(several=len(wanted) > 1, json=json)

    async def print_one(client: "Client", job_id: str) -> int:
        try:
            if follow:
                pieces: AsyncIterator[Log] = client.follow(
                    job_id, stream, index=index, attempt=attempt, lines=lines
                )
            else:
                pieces = _so_far(client, job_id, stream, index, attempt, lines)
            async for piece in pieces:
                printer.show(job_id, piece)
        except Refusal as refusal:
            output.refusal(job_id, refusal)
            return options.exit_status(refusal)
        return 0

    async with options.connect() as client:
        if follow:
            statuses = await asyncio.gather(*(print_one(client, job_id) for job_id in wanted))
        else:
            statuses = [await print_one(client, job_id) for job_id in wanted]
    return next(filter(None, statuses), 0)


async def _so_far(
    client: "Client", job_id: str, stream: Stream, index: int | None, attempt: int | None, lines: int | None
) -> AsyncIterator[Log]:
    piece = await client.logs(
        job_id, stream, index=index, attempt=attempt, lines=lines, max_bytes=MAX_LOG_BYTES
    )
    yield piece
    size = piece.size  # Stop at the first size seen, because the job may write faster than this reads.
    while piece.text and piece.next_offset < size:
        piece = await client.logs(
            job_id,
            stream,
            index=index,
            attempt=piece.attempt,
            offset=piece.next_offset,
            max_bytes=MAX_LOG_BYTES,
        )
        yield piece


class _Printer:
    """Prints pieces of output. Like `tail`, it puts a heading wherever one job's gives way to another's."""

    def __init__(self, several: bool, json: bool) -> None:
        self._several, self._json = several, json
        self._current: str | None = None

    def show(self, job_id: str, piece: Log) -> None:
        if self._json:
            output.print_json({"job_id": job_id, **msgspec.to_builtins(piece)} if self._several else piece)
            return
        if self._several and job_id != self._current:
            output.write(b"\n" * bool(self._current) + f"==> {job_id} <==\n".encode())
            self._current = job_id
        _show(piece)


async def show_both(client: "Client", job_id: str) -> None:
    """Copy a job's two outputs to ours until it ends. A failure to read them is not the job's failure."""

    async def show(stream: Stream) -> None:
        try:
            async for piece in client.follow(job_id, stream):
                if stream == "stderr" and not piece.offset:
                    job = await client.get(job_id)
                    if job.stderr == job.stdout:
                        return
                _show(piece, stderr=stream == "stderr")
        except Refusal as refusal:
            output.note(f"cannot show {stream}:", refusal.message)

    await asyncio.gather(show("stdout"), show("stderr"))


def _show(piece: Log, *, stderr: bool = False) -> None:
    output.write(base64.b64decode(piece.base64) if piece.base64 else piece.text.encode(), stderr=stderr)
