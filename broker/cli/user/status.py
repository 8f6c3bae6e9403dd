"""`status`."""

import asyncio
from collections.abc import Iterator
from typing import Annotated

from cyclopts import Parameter

from broker.cli.arguments import options, values
from broker.cli.render import describe, output
from broker.cli.render.output import Cell
from broker.messages.records import Record
from broker.messages.replies import JobStatus
from broker.messages.states import Code, Refusal


async def status(
    *job_ids: values.JobId,
    index: Annotated[int | None, Parameter(metavar="N")] = None,
    json: options.Json = False,
) -> int:
    """Show all that is known of jobs.

    Parameters
    ----------
    job_ids
        The jobs.
    index
        One task of an array instead.
    """
    if not job_ids:
        raise options.UsageError("give a job id; `hpc-broker list` shows the jobs")
    async with options.connect() as client:
        asked = (client.get(job_id, index=index) for job_id in job_ids)
        answers = await asyncio.gather(*asked, return_exceptions=True)
    for position, (job_id, answer) in enumerate(zip(job_ids, answers, strict=True)):
        if isinstance(answer, Refusal) and answer.code == Code.NOT_FOUND:
            output.refusal(job_id, answer)
        elif isinstance(answer, BaseException):
            raise answer
        elif json:
            output.print_json(answer)
        else:
            if position:
                output.say()
            output.table(None, ((output.text(name, "bold"), fact) for name, fact in _facts(answer) if fact))
    return int(any(isinstance(answer, Refusal) for answer in answers))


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
    yield "cluster", job.cluster
    yield "placed", describe.one_line(job.placement)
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
    yield "workdir", job.workdir
    yield "stdout", job.stdout
    yield "stderr", job.stderr
    for position, file in enumerate(job.outputs.files if job.outputs else ()):
        yield "" if position else "outputs", f"{file.store}:{file.key} ({describe.size(file.size)})"
    for position, line in enumerate((job.stderr_tail or "").splitlines()):
        yield "" if position else "stderr ends", line.expandtabs()
