"""The executor for OpenPBS and PBS Pro."""

from collections.abc import Container, Mapping, Sequence
from functools import lru_cache

from broker.executors import unreadable
from broker.executors.interface import (
    AccountingQuery,
    CommandResult,
    Directives,
    RunCommand,
    SchedulerError,
    SubmitCommand,
    SubmitResult,
    SubmitSpec,
    Target,
    usage_of,
)
from broker.executors.pbs import qstat, qsub, select, states
from broker.executors.pbs_family import attributes, kill_messages
from broker.executors.pbs_family.executor import PbsFamily, job_shell, owned
from broker.jobs.evidence import SchedulerRow, SchedulerState
from broker.messages.job import Job, Resources
from broker.messages.records import Usage
from broker.messages.states import Reason


def _dropped(native_id: str, tag: str) -> SchedulerRow:
    return SchedulerRow(
        native_id=native_id,
        tag=tag,
        state=SchedulerState.ENDED,
        reason=Reason.LAUNCH_FAILURE,
        message="PBS gave the job an id, but has no record of it, not even in its history: "
        "a routing queue drops a job that none of its destinations accepts",
        unless_started=True,
    )


@lru_cache(maxsize=1)
def _live_jobs(output: CommandResult) -> Mapping[str, attributes.Attributes]:
    return qstat.parse(output).jobs


class Pbs(PbsFamily):
    title = "PBS"
    tried_versions = ("PBS 23.06",)
    version_pattern = r"^pbs_version = (\S+)"
    job_shell = job_shell("PBS_ARRAY_INDEX")
    cap_refusal = "would exceed|Maximum number of jobs .*already in"
    array_refusal = "Array job exceeds server or queue size limit"

    def directives(self, script: str) -> Directives:
        return qsub.read(script)

    def chosen_fields(self, job: Job, found: Directives) -> set[str]:
        # A reservation is a queue.
        return super().chosen_fields(job, found) | ({"queue"} if job.reservation else set())

    def submission(self, spec: SubmitSpec) -> SubmitCommand:
        return qsub.submission(spec)

    def array_variables(self, indexes: Sequence[int]) -> Mapping[str, str]:
        return {"PBS_ARRAY_INDEX": '"$hb_index"'}

    def submit_result(self, output: CommandResult) -> SubmitResult:
        return qsub.submit_result(output)

    async def queue(self, run: RunCommand, prefix: str, known: Sequence[str]) -> list[SchedulerRow]:
        # Finished jobs are asked for by id, so that the answer does not grow with the server's history.
        listing = await self._list(run, qstat.command(known, qstat.LIVE), set(known))
        rows = states.scheduler_rows(listing.jobs, prefix, set(known))
        # Without job history, a finished task is listed but not how it ended. It is left out here, so that
        # the poller asks `history` about it.
        return [row for row in rows if listing.history or not row.unless_started]

    async def history(self, run: RunCommand, queries: Sequence[AccountingQuery]) -> list[SchedulerRow]:
        ids = {job.native_id: job.tag for job in queries if job.native_id}
        unconfirmed = [job.since for job in queries if not job.native_id]
        # Without -E qstat follows a job to the server that it was moved to, which is the only way to find it
        # where there is no history. That is slow, so -E is left out only when there are few jobs.
        options = "-t" if len(ids) <= 20 and not unconfirmed else "-E -t"
        selection = qstat.created_since(min(unconfirmed)) if unconfirmed else None
        listing = await self._list(
            run, f"{kill_messages.command(queries)}; {qstat.command(ids, selection, options)}", ids
        )
        rows = owned(states.scheduler_rows(listing.jobs, "", ids), queries)
        rows += [
            _dropped(name, tag) for name, tag in ids.items() if listing.history and name not in listing.jobs
        ]
        # The rows go from the weakest evidence to the strongest, since later rows win.
        return [
            *(row for row in rows if row.unless_started),
            *kill_messages.kills(listing.preamble, queries),
            *(row for row in rows if not row.unless_started),
        ]

    async def usage(
        self, run: RunCommand, queries: Sequence[AccountingQuery]
    ) -> Mapping[Target, Usage] | None:
        ids = {job.native_id: None for job in queries if job.native_id}
        listing = await self._list(run, qstat.command(ids), ids)
        return (
            usage_of(owned(states.scheduler_rows(listing.jobs, "", ids), queries))
            if listing.history
            else None
        )

    async def _list(self, run: RunCommand, command: str, known: Container[str]) -> qstat.Listing:
        listing = qstat.parse(await run(command))
        # The first server shows a moved job as M for good, and then as a success however it ended.
        moved = [
            f"{name}@{job['queue'].partition('@')[2]}"
            for name, job in listing.jobs.items()
            if job.get("job_state") == "M"
            and "@" in job.get("queue", "")
            and (name in known or attributes.tag(job, None))
        ]
        if moved:
            try:
                there = qstat.parse(await run(qstat.command(moved, options="-t"))).jobs
            # These jobs keep the state M, so that the poll still works for the others.
            except SchedulerError as error:
                unreadable.report("qstat", f"{moved[0]} has moved to a server that gives no answer: {error}")
            else:
                finished = [name.partition("@")[0] for name in moved]
                for name in finished:
                    if listing.jobs[name].get("substate") == "92" and name not in there:
                        # The job has ended and that server has forgotten it, so only the wrapper's record can
                        # say how.
                        listing.jobs[name] |= {"job_state": "F", "stime": ""}
                listing.jobs |= there
        return listing

    async def _attributes(self, run: RunCommand, native_id: str) -> attributes.Attributes | None:
        return _live_jobs(await run(qstat.command([], qstat.LIVE, "-E"))).get(native_id)

    def _resources(self, now: Mapping[str, str], wanted: Resources, job: Job) -> dict[str, str]:
        return select.overlaid(now, wanted, [])
