"""The executor: which commands are run when, and the little that it remembers between polls."""

import re
import shlex
import time
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

from more_itertools import chunked

from broker.config import Cluster
from broker.executors import unreadable
from broker.executors.interface import (
    AccountingQuery,
    CommandResult,
    Directives,
    Executor,
    JobShell,
    RunCommand,
    SchedulerError,
    SubmitCommand,
    SubmitResult,
    SubmitSpec,
    Target,
    usage_of,
)
from broker.executors.sge import directives, qacct, qalter, qstat, qsub, values
from broker.executors.sge.settings import GridEngineNames
from broker.jobs.evidence import SchedulerRow, SchedulerState
from broker.messages.job import Changes, Job
from broker.messages.records import Usage
from broker.messages.states import Code, Refusal

# `qstat -j` is costly for qmaster, so it is asked about this many jobs at a time.
MAX_DESCRIBED = 200
# Linux limits one argument to 128 KiB.
_IDS_PER_QUERY = 10_000


class GridEngine(Executor):
    tried_versions = ("Grid Engine (SGE 8.1.9)",)
    prelude = "unset SGE_DEBUG_LEVEL MORE_INFO; hb_submit_command=qsub"
    field_options: ClassVar = {"account": "-A", "queue": "-q"}
    cap_refusal = "jobs are allowed per"
    array_refusal = "more than [0-9]+ tasks"
    tasks_count_as_jobs = False
    job_shell = JobShell(
        native_id="$JOB_ID",
        own_id="$JOB_ID",
        index="$SGE_TASK_ID",
        submit_dir_variable="SGE_O_WORKDIR",
        path_commands=("qstat",),
        cpu_variables=("NSLOTS",),
        # With 99 Grid Engine runs the job again, and with 100 it leaves it in the error state Eqw.
        reserved_exits=(99, 100),
        signals_by_file=True,
    )

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._names = cluster.section("sge", GridEngineNames)
        self._details: dict[str, qstat.Details] = {}
        self._described_at = time.monotonic()
        # Whether jobs lose their tag here, which is not known until a poll has met one.
        self._renamed: bool | None = None

    def directives(self, script: str) -> Directives:
        return directives.read(script)

    def pool_amounts(self, option: list[str], job: Job) -> Mapping[str, int | None] | None:
        names = self._names
        match option:
            case ["-V"] | ["-r", "n" | "no"]:
                return {}
            case ["-tc", _] if not job.array:  # It is already part of the array that `-t` gave.
                return {}
            case ["-pe", names.parallel_environment, slots] if slots.isdecimal():
                return {"cpus": values.integer(slots)}
            case ["-l", text] if (asked := values.requests(text)).keys() <= {"h_rt", names.memory_resource}:
                time, memory = asked.get("h_rt"), asked.get(names.memory_resource)
                amounts = {"walltime": values.seconds(time)} if time else {}
                return amounts | ({"memory_per_cpu": values.size(memory)} if memory else {})
        return None

    def submission(self, spec: SubmitSpec) -> SubmitCommand:
        return qsub.submission(spec, self._names)

    def for_wrappers(self, submission: SubmitCommand) -> SubmitCommand:
        return qsub.for_wrappers(submission)

    def array_variables(self, indexes: Sequence[int]) -> Mapping[str, str]:
        return qsub.array_variables(indexes)

    def submit_result(self, output: CommandResult) -> SubmitResult:
        return qsub.submit_result(output)

    async def queue(self, run: RunCommand, prefix: str, known: Sequence[str]) -> list[SchedulerRow]:
        followed = set(known)
        output = await run(qstat.poll(prefix))
        listed = qstat.polled(output)
        if qstat.FILTERED in output.stdout:
            # A hidden job that the site has also renamed can be found only by its number.
            for ids in chunked(sorted(followed - {"", *(row.id for row in listed)}), _IDS_PER_QUERY):
                listed += qstat.polled(await run(qstat.unfiltered(",".join(ids))))
        rows = []
        for row in listed:
            if not row.id.isdecimal() and not row.name:
                # If the row were left out and it is one of ours, that job would seem to have left the queue.
                unreadable.report_fields("qstat", row.fields, "JB_job_number", "JB_name")
                raise SchedulerError("qstat printed a job without a number or a name")
            tag = qstat.tag(row.name)
            if row.id in followed or (tag and tag.startswith(prefix)):
                rows.append((row, tag))
                self._renamed = self._renamed or tag is None
        await self._describe(run, [row for row, tag in rows if tag and row.id.isdecimal()])
        found = [qstat.scheduler_row(row, tag, self._names, self._details.get(row.id)) for row, tag in rows]
        # `-hold_jid` shows as a hold too, but such a job is only waiting its turn.
        if waiting := [
            each
            for each in found
            if each.state is SchedulerState.HELD and each.record and each.record.pending_reason
        ]:
            held = {row.id for row in qstat.rows(await run(qstat.command("hu")))}
            for each in waiting:
                each.state = SchedulerState.HELD if each.native_id in held else SchedulerState.QUEUED
        return found

    async def _describe(self, run: RunCommand, rows: list[qstat.Row]) -> None:
        """Fetch `qstat -j`: at once for jobs in the error state, and for others at most every second poll."""
        old = self._details
        # Ids are reused, so the name is compared too, to tell this job from an earlier one.
        kept = [
            row.id for row in rows if row.id in old and qstat.tag(old[row.id].name) == qstat.tag(row.name)
        ]
        self._details = details = {id: old[id] for id in kept}
        wanted = [row.id for row in rows if qstat.scheduler_state(row.state) is SchedulerState.STUCK]
        wanted = [id for id in wanted if id not in details or not details[id].error]
        if time.monotonic() - self._described_at >= 2 * self.cluster.poll_interval:
            wanted += [row.id for row in rows if row.id not in details]
            wanted += [row.id for row in rows if qstat.scheduler_state(row.state) is SchedulerState.QUEUED]
        if ids := list(dict.fromkeys(wanted))[:MAX_DESCRIBED]:
            self._described_at = time.monotonic()
            details |= qstat.details((await run(f"{values.PLAIN} qstat -j {','.join(ids)}")).stdout)

    async def history(self, run: RunCommand, queries: Sequence[AccountingQuery]) -> list[SchedulerRow]:
        ends = await self._ends(run, queries)
        if ends is None:
            return []
        # Whatever was sent to a node gets an entry in the end, so one without was deleted while it waited.
        ended = {(end.tag, end.native_id) for end in ends if end.indexes is None}
        return ends + [
            SchedulerRow(
                native_id=each.native_id,
                tag=each.tag,
                state=SchedulerState.CANCELLED,
                message="deleted from the queue before it started",
                unless_started=True,
            )
            for each in queries
            if each.native_id and (each.tag, each.native_id) not in ended
        ]

    async def usage(
        self, run: RunCommand, queries: Sequence[AccountingQuery]
    ) -> Mapping[Target, Usage] | None:
        ends = await self._ends(run, queries)
        if ends is None:
            # The file is also missing until a new cell's first job has ended.
            settings = await run("command -v qacct >/dev/null || echo accounting=false; qconf -sconf")
            return None if re.search(r"accounting=(?:false|0)", settings.stdout, re.IGNORECASE) else {}
        return usage_of(ends)

    async def _ends(self, run: RunCommand, queries: Sequence[AccountingQuery]) -> list[SchedulerRow] | None:
        if not queries:
            return []
        by_number = self._renamed is not False and any(each.submitted for each in queries)
        entries = qacct.entries(await run(qacct.command(queries, by_number=by_number)))
        if entries is None:
            return None
        return list(qacct.scheduler_rows(entries, queries, self._names))

    async def control(
        self, run: RunCommand, action: Literal["cancel", "hold", "release"], targets: Sequence[Target]
    ) -> Mapping[Target, str]:
        return qalter.refusals(await run(qalter.command(action, targets)), targets) if targets else {}

    async def update(
        self, run: RunCommand, native_id: str, job: Job, changes: Changes, query: RunCommand | None = None
    ) -> None:
        output = await (query or run)(qstat.command("prs"))
        rows = qstat.by_id(output).get(native_id)
        if not rows:
            raise Refusal(Code.CONFLICT, f"job {native_id} is no longer in the queue")
        if argv := qalter.alteration(rows, job, changes, self._names):
            qalter.check_altered(await run(f"LC_ALL=C {shlex.join(argv)}"))

    async def version(self, run: RunCommand) -> str | None:
        # PBS has a qstat too, but no qconf.
        output = await run("qconf -help")
        lines = output.stdout.strip().splitlines()
        if len(lines) > 1 and lines[1].startswith("usage: qconf"):
            return f"Grid Engine ({lines[0].strip()})"
        if "SGE_ROOT" in output.words or "cell directory" in output.words:
            raise SchedulerError(f"{output.words} Source the cell's settings.sh in the cluster's `setup`.")
        return None
