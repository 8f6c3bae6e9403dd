"""`status`."""

import asyncio
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import msgspec
from cyclopts import Parameter

from broker.cli.arguments import options, values
from broker.cli.render import describe, output
from broker.cli.render.output import Cell
from broker.messages.records import Record
from broker.messages.replies import AttemptStatus, JobStatus
from broker.messages.states import Code, Reason, Refusal

if TYPE_CHECKING:
    from broker.client import Client

# Schedulers list a task as `12_3`, `12.3` or `12[3].server`.
_TASK_ID = re.compile(r"(\d+)(?:[_.]\d+|\[\d+\].*)")


async def status(
    *job_ids: values.JobId,
    index: Annotated[int | None, Parameter(metavar="N")] = None,
    request: bool = False,
    json: options.Json = False,
) -> int:
    """Show all that is known of jobs.

    Parameters
    ----------
    job_ids
        The jobs, by their ids or by the ids that their schedulers gave them.
    index
        One task of an array instead.
    request
        Also show the job as it was submitted, without the values of its variables.
    """
    if not job_ids:
        raise options.UsageError("give a job id; `hpc-broker list` shows the jobs")
    async with options.connect() as client:
        answers = await asyncio.gather(
            *(_find(client, job_id, index, request) for job_id in job_ids), return_exceptions=True
        )
    separate = False
    for job_id, answer in zip(job_ids, answers, strict=True):
        if isinstance(answer, Refusal) and answer.code == Code.NOT_FOUND:
            output.refusal(job_id, answer)
            continue
        if isinstance(answer, BaseException):
            raise answer
        for job in answer:
            if json:
                output.print_json(job)
                continue
            if separate:
                output.say()
            output.table(None, ((output.text(name, "bold"), fact) for name, fact in _facts(job) if fact))
            separate = True
    return int(any(isinstance(answer, Refusal) for answer in answers))


async def _find(client: "Client", wanted: str, index: int | None, request: bool) -> list[JobStatus]:
    """Return the job with this id. If there is none, return those that have it as their native id."""
    try:
        job = await client.get(wanted)
    except Refusal as refusal:
        if refusal.code not in (Code.NOT_FOUND, Code.INVALID):
            raise
        try:
            found = await client.list(native_id=wanted)
        except Refusal as second:
            raise (refusal if second.code == Code.INVALID else second) from None
        if not found and (task := _TASK_ID.fullmatch(wanted)):
            # The scheduler's number for a task may differ from its index, so the whole array is shown.
            found = [one for one in await client.list(native_id=task[1]) if one.tasks]
        if not found:
            raise
        return [await client.get(one.job_id, index=index, request=request) for one in found]
    return [job if index is None and not request else await client.get(wanted, index=index, request=request)]


def _facts(job: JobStatus) -> Iterator[tuple[str, Cell]]:
    record = job.record or Record()
    sizes = {"nodes": record.node_count, "cpus": record.cpus, "gpus": record.gpus}
    limits = {
        "memory": describe.size(record.memory_bytes),
        "walltime": describe.span(record.walltime_seconds),
    }
    yield "job", job.job_id if job.index is None else f"{job.job_id}[{job.index}]"
    yield "name", job.name if job.name != job.job_id else None
    yield "state", describe.state_with_detail(job)
    yield "result", describe.result(job)
    yield "rerun of", job.rerun_of
    yield "rerun as", job.rerun_as
    yield "cluster", job.cluster
    yield "placed", describe.one_line(job.placement)
    yield "pool", job.pool
    yield "native id", job.native_id
    yield "queue", record.queue
    yield "account", record.account
    yield "qos", record.qos
    yield "resources", describe.pairs({name: value for name, value in (sizes | limits).items() if value})
    yield "nodes", record.nodes
    yield "labels", describe.pairs(job.labels)
    yield "accepted", describe.time(job.accepted_at)
    yield "expected start", describe.time(record.expected_start)
    yield "started", describe.time(record.started_at)
    yield "ended", describe.time(record.ended_at or (job.time if job.state.final else None))
    yield ("usage", describe.usage(job.usage)) if job.usage else ("elapsed", describe.elapsed(job))
    for attempt in job.attempts:
        yield f"attempt {attempt.attempt}", _attempt(attempt)
    yield "workdir", job.workdir
    yield "stdout", job.stdout
    yield "stderr", job.stderr
    for position, file in enumerate(job.outputs.files if job.outputs else ()):
        yield "" if position else "outputs", f"{file.store}:{file.key} ({describe.size(file.size)})"
    for position, line in enumerate((job.stderr_tail or "").splitlines()):
        yield "" if position else "stderr ends", line.expandtabs()
    request = msgspec.json.format(msgspec.json.encode(job.request)).decode() if job.request else ""
    for position, line in enumerate(request.split("\n")):
        yield "" if position else "request", line


def _attempt(attempt: AttemptStatus) -> Cell:
    asked = describe.pairs(msgspec.to_builtins(attempt.resources) or {})
    why = f"exit code {attempt.exit_code}" if attempt.reason == Reason.EXIT_CODE else attempt.reason
    used = describe.usage(attempt.usage) if attempt.usage else None
    return output.line(
        describe.state(attempt.state), why and f"({why})", f"on {attempt.cluster}", asked, used
    )
