"""`logs`."""

import asyncio
import base64
from typing import TYPE_CHECKING, Annotated, Literal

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
    job_id: values.JobId,
    /,
    *,
    follow: Annotated[bool, Parameter(alias="-f")] = False,
    stderr: bool = False,
    index: Annotated[int | None, Parameter(metavar="N"), described(Logs, "index")] = None,
    lines: Annotated[
        int | None, Parameter(alias=("--tail", "-n"), metavar="N", validator=validators.Number(gte=1))
    ] = None,
    json: options.Json = False,
) -> None:
    """Print a job's output, while it runs or after.

    Parameters
    ----------
    job_id
        The job.
    follow
        Go on until the job ends.
    stderr
        Its standard error instead.
    lines
        Start with the last so many lines.
    """
    stream: Stream = "stderr" if stderr else "stdout"
    show = output.print_json if json else _show
    async with options.connect() as client:
        if follow:
            async for piece in client.follow(job_id, stream, index=index, lines=lines):
                show(piece)
            return
        piece = await client.logs(job_id, stream, index=index, lines=lines, max_bytes=MAX_LOG_BYTES)
        show(piece)
        size = piece.size  # Stop at the first size seen, because the job may write faster than this reads.
        while piece.text and piece.next_offset < size:
            offset = piece.next_offset
            piece = await client.logs(job_id, stream, index=index, offset=offset, max_bytes=MAX_LOG_BYTES)
            show(piece)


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
