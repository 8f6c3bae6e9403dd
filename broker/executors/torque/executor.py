"""The executor for Torque."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import msgspec

from broker.executors.interface import (
    AccountingQuery,
    CommandResult,
    Directives,
    RunCommand,
    SubmitCommand,
    SubmitResult,
    SubmitSpec,
    Target,
    usage_of,
)
from broker.executors.pbs_family import attributes, kill_messages, layout
from broker.executors.pbs_family.executor import PbsFamily, job_shell, owned
from broker.executors.torque import nodes, qstat, qsub, states
from broker.jobs.evidence import SchedulerRow
from broker.messages.job import Changes, Job, Resources
from broker.messages.records import Usage
from broker.messages.states import Code, Refusal


@lru_cache(maxsize=1)
def _live_jobs(output: CommandResult) -> Mapping[str, attributes.Attributes]:
    # Tasks start in order, so the last of an array is the likeliest still to wait.
    jobs = (job for job in map(qstat.attributes, qstat.records(output)) if job.get("job_state") != "C")
    return {attributes.target(job.get("Job_Id", "")).native_id: job for job in jobs}


class Torque(PbsFamily):
    title = "Torque"
    tried_versions = ("Torque 6.1",)
    version_pattern = r"^[Vv]ersion: (\d\S*)"
    job_shell = job_shell("PBS_ARRAYID")
    cap_refusal = "Maximum number of jobs already in"
    array_refusal = "array size too large"
    # qrls fails on a job that is not held, and in an array stops at the first such task.
    release_command = 'qhold "$id" && qrls "$id"'
    # A task that is deleted while the throttle holds it keeps that hold, and uses up one of the array's
    # running slots for good.
    before_cancelling_tasks = "qalter -h u"

    def directives(self, script: str) -> Directives:
        return qsub.read(script)

    def submission(self, spec: SubmitSpec) -> SubmitCommand:
        return qsub.submission(spec)

    def array_variables(self, indexes: Sequence[int]) -> Mapping[str, str]:
        return {"PBS_ARRAYID": '"$hb_index"'}

    def submit_result(self, output: CommandResult) -> SubmitResult:
        return qsub.submit_result(output)

    async def queue(self, run: RunCommand, prefix: str, known: Sequence[str]) -> list[SchedulerRow]:
        return list(states.scheduler_rows(qstat.records(await run(qstat.MINE)), prefix, set(known)))

    async def history(self, run: RunCommand, queries: Sequence[AccountingQuery]) -> list[SchedulerRow]:
        """A finished job stays in the queue for `keep_completed`, and then only its log is left."""
        if not any(job.native_id for job in queries):
            return []
        return kill_messages.kills((await run(kill_messages.command(queries))).stdout, queries)

    async def usage(
        self, run: RunCommand, queries: Sequence[AccountingQuery]
    ) -> Mapping[Target, Usage] | None:
        rows = owned(await self.queue(run, "", [job.native_id for job in queries if job.native_id]), queries)
        # What has left the queue never comes back, so there is nothing to wait for.
        return usage_of(rows) if rows else None

    async def update(
        self, run: RunCommand, native_id: str, job: Job, changes: Changes, query: RunCommand | None = None
    ) -> None:
        if changes.queue and "[]" in native_id:
            # qmove exits 0, and leaves every task where it was.
            raise Refusal(Code.UNSUPPORTED, "changes.queue: Torque cannot move an array")
        await super().update(run, native_id, job, changes, query)

    async def _attributes(self, run: RunCommand, native_id: str) -> attributes.Attributes | None:
        return _live_jobs(await run(qstat.MINE)).get(native_id)

    def _resources(self, now: Mapping[str, str], wanted: Resources, job: Job) -> dict[str, str]:
        # Torque's `mem` is for the whole job, so it changes with the number of nodes.
        if layout.shapes(wanted):
            wanted = msgspec.structs.replace(wanted, memory=job.resources.memory)
        resources = nodes.overlaid(now, wanted, [])
        if attributes.size(resources.get("mem")) == attributes.size(now.get("mem")):
            resources.pop("mem", None)  # The size is the same, although the server spells it differently.
        return resources
