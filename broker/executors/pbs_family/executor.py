"""The methods that are the same for OpenPBS and Torque."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, Literal

import msgspec

from broker.executors.interface import (
    AccountingQuery,
    Executor,
    JobShell,
    RunCommand,
    SchedulerError,
    SubmitCommand,
    Target,
)
from broker.executors.owners import Owners
from broker.executors.pbs_family import attributes, layout, pool_amounts, qalter, qsub
from broker.jobs.evidence import SchedulerRow
from broker.messages.job import Changes, Job, Resources
from broker.messages.states import Code, Refusal

_SEQUENCE = "${PBS_JOBID%%[!0-9]*}"
_SERVER = '${PBS_JOBID#"${PBS_JOBID%%.*}"}'


def job_shell(index_variable: str) -> JobShell:
    return JobShell(
        native_id=f"{_SEQUENCE}${{{index_variable}:+[]}}{_SERVER}",
        own_id=_SEQUENCE,
        full_id="$PBS_JOBID",
        index=f"${{{index_variable}-}}",
        submit_dir_variable="PBS_O_WORKDIR",
        path_commands=("qstat",),
        cpu_variables=("NCPUS", "PBS_NP", "PBS_NUM_PPN"),
        # qsig reaches every process of the job, and the login shell above the script dies of it.
        signals_by_file=True,
    )


def owned(rows: Iterable[SchedulerRow], queries: Sequence[AccountingQuery]) -> list[SchedulerRow]:
    """The rows that belong to the jobs that were asked for, each with its job's tag."""
    owners = Owners(queries)
    return [
        msgspec.structs.replace(row, tag=tag)
        for row in rows
        if (tag := owners.tag(row.native_id, row.tag, row.record.submitted_at if row.record else None))
    ]


class PbsFamily(Executor):
    prelude = "unset PBS_DPREFIX; hb_submit_command=qsub"
    field_options: ClassVar = {"account": "-A", "queue": "-q"}
    title: ClassVar[str]
    version_pattern: ClassVar[str]
    release_command: ClassVar[str] = 'qrls "$id"'
    before_cancelling_tasks: ClassVar[str | None] = None

    def pool_amounts(self, option: list[str], job: Job) -> Mapping[str, int | None] | None:
        return pool_amounts.of(option)

    @abstractmethod
    async def _attributes(self, run: RunCommand, native_id: str) -> attributes.Attributes | None:
        """The attributes of a job that has not ended. For an array they are those of its waiting tasks.

        The command is the same for every job, so that many updates can share one query.
        """

    @abstractmethod
    def _resources(self, now: Mapping[str, str], wanted: Resources, job: Job) -> dict[str, str]:
        """The resource list `now` of `job`, with `wanted` laid over it."""

    def for_wrappers(self, submission: SubmitCommand) -> SubmitCommand:
        return qsub.for_wrappers(submission)

    async def control(
        self, run: RunCommand, action: Literal["cancel", "hold", "release"], targets: Sequence[Target]
    ) -> Mapping[Target, str]:
        if not targets:
            return {}
        if action == "cancel":
            return await qalter.cancel(run, targets, self.before_cancelling_tasks)
        return await qalter.each(run, 'qhold "$id"' if action == "hold" else self.release_command, targets)

    async def update(
        self, run: RunCommand, native_id: str, job: Job, changes: Changes, query: RunCommand | None = None
    ) -> None:
        if changes.qos:
            raise Refusal(Code.UNSUPPORTED, f"changes.qos: {self.title} has no quality of service")
        queue = changes.queue and qsub.queue_name(changes.queue, "changes.queue")
        job = changes.applied(job)
        layout.check(job.resources, self.title, "changes.resources")
        wanted = changes.resources
        if layout.shapes(wanted):
            # PBS writes nodes, tasks and CPUs as a single resource, so changing one needs the present values
            # of the others.
            wanted = msgspec.structs.replace(
                job.resources, memory=wanted.memory, gpus=wanted.gpus, walltime=wanted.walltime
            )
        # The changes are applied to what the job has now, to keep what the site or a person has added since
        # it was submitted.
        found = await self._attributes(query or run, native_id)
        if found is None:
            raise Refusal(Code.CONFLICT, f"{self.title} has no waiting or running job {native_id}")
        prefix = "Resource_List."
        now = {name.removeprefix(prefix): value for name, value in found.items() if name.startswith(prefix)}
        resources = self._resources(now, wanted, job)
        changed = {name: value for name, value in resources.items() if now.get(name) != value}
        await qalter.alter(run, native_id, found, changed, queue)

    async def version(self, run: RunCommand) -> str | None:
        output = await run("qstat --version")
        found = re.search(self.version_pattern, f"{output.stdout}\n{output.stderr}", re.MULTILINE)
        return f"{self.title} {found[1]}" if found else None


def complete(stderr: str, harmless: str) -> None:
    """Raise a SchedulerError if qstat or qselect printed an error that does not match `harmless`.

    Their exit status is not enough, because it may be 0 after an error.
    """
    for line in stderr.split("\n"):
        if qsub.away(line) or (line.startswith(("qstat:", "qselect:")) and not re.search(harmless, line)):
            raise SchedulerError(stderr.strip()[-2000:])
