"""`wait`, and the waiting that other commands do on request."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from broker.cli.arguments import options, values
from broker.cli.render import describe, output
from broker.cli.render.progress import Progress, progress
from broker.cli.user import logs
from broker.messages.replies import JobStatus
from broker.messages.states import Refusal, State

if TYPE_CHECKING:
    from broker.client import Client

TIMED_OUT = 124  # This is the exit status of timeout(1).

Timeout = Annotated[str | None, Parameter(metavar="SPAN")]


async def wait(
    *job_ids: values.JobId, label: values.Labels = (), timeout: Timeout = None, json: options.Json = False
) -> int:
    """Wait for jobs to end, and exit with the code of the first that did not complete.

    Parameters
    ----------
    job_ids
        The jobs. They may have ended long ago.
    label
        Instead of ids: every job that has these labels now, and has not been rerun.
    timeout
        Give up after so many seconds, or a span such as 2h, with exit status 124.
    """
    labels, limit = values.pairs("--label", label), values.seconds("--timeout", timeout)
    if bool(job_ids) == bool(labels):
        raise options.UsageError("give either job ids or --label")
    async with options.connect() as client:
        if labels:
            job_ids = tuple(
                job.job_id for job in reversed(await client.list(labels=labels)) if not job.rerun_as
            )
            if not job_ids:
                raise options.UsageError(f"no job has the labels {describe.pairs(labels)}")
        return await until_ended(client, job_ids, timeout=limit, json=json)


async def until_ended(
    client: "Client",
    job_ids: Sequence[str],
    *,
    timeout: float | None = None,
    json: bool = False,
    follow: bool = False,
) -> int:
    """Report each job as it ends, and return the exit status for all. `follow` needs a single job."""
    statuses: dict[str, int | None] = dict.fromkeys(job_ids)
    ended: Counter[str] = Counter()
    try:
        async with asyncio.timeout(timeout), aclosing(client.as_ended(statuses)) as endings:
            if follow:
                await logs.show_both(client, job_ids[0])
            doing = "waiting" if len(statuses) > 1 else job_ids[0]
            with progress(doing, len(statuses), wanted=not (json and output.out.is_terminal)) as bar:
                single = bar.shown and len(statuses) == 1
                watcher = asyncio.create_task(_show_state(client, job_ids[0], bar)) if single else None
                try:
                    async for job in endings:
                        statuses[job.job_id] = exit_status(job)
                        ended[job.state] += 1
                        bar.done, bar.detail = bar.done + 1, describe.counts(ended)
                        if json:
                            output.print_json(job)
                        else:
                            show = output.note if follow else bar.say
                            show(job.job_id, describe.state_with_detail(job))
                        if len(statuses) == 1 and not (json or follow):
                            for line in (job.stderr_tail or "").splitlines():
                                output.note(output.text(f"  {line.expandtabs()}", "dim"))
                finally:
                    if watcher:
                        watcher.cancel()
    except TimeoutError:
        output.error(f"gave up after {timeout:g} s; {_still_going(statuses)}")
        return TIMED_OUT
    except asyncio.CancelledError:
        output.note(f"stopped waiting; {_still_going(statuses)}")
        raise
    if len(statuses) > 1 and not json:
        output.note(describe.counts(ended))
    return next(filter(None, statuses.values()), 0)


def exit_status(job: JobStatus) -> int:
    """Return zero only for a job that completed, because a cancelled script may well have exited with 0."""
    if job.state is State.COMPLETED:
        return 0
    return job.exit_code if job.exit_code and 0 < job.exit_code < 256 else 1


def _still_going(statuses: dict[str, int | None]) -> str:
    going = [job_id for job_id, status in statuses.items() if status is None]
    return f"{going[0]} goes on" if len(going) == 1 else f"{len(going):,} jobs go on"


async def _show_state(client: "Client", job_id: str, bar: Progress) -> None:
    from broker.client import ClientError

    while True:
        with suppress(ClientError, Refusal):  # The wait itself reports an error that lasts.
            job = await client.get(job_id)
            tasks = job.tasks or {}
            bar.total = sum(tasks.values())
            bar.done = sum(count for state, count in tasks.items() if State(state).final)
            bar.detail = output.line(describe.elapsed(job), describe.state_with_detail(job))
        await asyncio.sleep(1)
