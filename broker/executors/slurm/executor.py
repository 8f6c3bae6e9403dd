"""The executor for Slurm, which runs each command and hands the output to its parser."""

import re
import secrets
import time
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

from broker import steps
from broker.config import Cluster
from broker.executors.interface import (
    AccountingQuery,
    CommandResult,
    Directives,
    Executor,
    JobShell,
    RunCommand,
    SubmitCommand,
    SubmitResult,
    SubmitSpec,
    Target,
)
from broker.executors.slurm import sacct, scancel, scontrol, squeue, usage
from broker.executors.slurm.inventory import requirements
from broker.executors.slurm.sbatch import command, directives, results
from broker.jobs.evidence import SchedulerRow
from broker.messages.job import Changes, Job
from broker.messages.records import Usage
from broker.ssh.shell import remote_code

_RECHECK_ACCOUNTING_SECONDS = 3600

# These variables would turn a job into an array, or spoil sbatch's answer. A site's defaults, such as
# SBATCH_ACCOUNT, stay. SBATCH_CLUSTERS is unset if it only names the local cluster. Otherwise `apply_login`
# checks that it names the cluster that the broker polls.
_PRELUDE = """\
hb_submit_command=sbatch
unset SBATCH_ARRAY_INX SBATCH_WAIT SBATCH_DEBUG
if [ -n "${SBATCH_CLUSTERS-}" ] && [ -z "${SLURM_CLUSTERS-}" ]; then
    hb_name=$(scontrol show config 2>/dev/null | sed -n 's/^ClusterName *= //p')
    [ "$SBATCH_CLUSTERS" != "$hb_name" ] || unset SBATCH_CLUSTERS
fi
"""
# These would hide jobs from a query or a cancel, or spread it over several clusters.
_QUERY_PRELUDE = """\
unset SQUEUE_ACCOUNT SQUEUE_ARRAY SQUEUE_FORMAT SQUEUE_FORMAT2 SQUEUE_LICENSES SQUEUE_NAMES SQUEUE_PARTITION
unset SQUEUE_PRIORITY SQUEUE_QOS SQUEUE_SORT SQUEUE_STATES SQUEUE_USERS SINFO_PARTITION SACCT_FORMAT
unset SCANCEL_ACCOUNT SCANCEL_BATCH SCANCEL_CTLD SCANCEL_FULL SCANCEL_HURRY SCANCEL_INTERACTIVE SCANCEL_NAME
unset SCANCEL_PARTITION SCANCEL_QOS SCANCEL_STATE SCANCEL_USER SCANCEL_VERBOSE SCANCEL_WCKEY
case ${SLURM_CLUSTERS-} in all | *,*) unset SLURM_CLUSTERS ;; esac
"""


class Slurm(Executor):
    tried_versions = ("Slurm 22.05.", "Slurm 24.11.", "Slurm 26.05.")
    submit_prelude = remote_code("executors/slurm/retries.sh") + remote_code("executors/slurm/submit.sh")
    prelude = _PRELUDE
    query_prelude = _QUERY_PRELUDE
    field_options: ClassVar = {"account": "--account", "queue": "--partition", "qos": "--qos"}
    cap_refusal = "error: (QOS|Assoc|Max)[A-Za-z]*Submit"
    array_refusal = "Invalid job array specification"
    job_shell = JobShell(
        native_id="${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}",
        own_id="$SLURM_JOB_ID",
        index="${SLURM_ARRAY_TASK_ID-}",
        submit_dir_variable="SLURM_SUBMIT_DIR",
        obeys_first_line=True,
        path_commands=("scontrol", "squeue", "qstat"),  # Slurm ships an imitation of qstat.
        cpu_variables=("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "SLURM_JOB_CPUS_PER_NODE"),
        # A step on another node may be stopped before this node has heard of it.
        warns_of_stop='[ "${SLURM_JOB_NUM_NODES-}${SLURM_HET_SIZE-}" = 1 ]',
        after_update=scontrol.IN_THE_JOB,
    )

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self.separator = f"~{secrets.token_hex(5)}~"  # Fields may hold any text, so this is random.
        self._no_accounting_until = 0.0
        self._window: int | None = None  # This is the widest search by time that accounting has not refused.

    def directives(self, script: str) -> Directives:
        return directives.read(script)

    def apply_login(self, found: Directives, variables: Mapping[str, str]) -> None:
        directives.apply_login(found, variables)

    def pool_amounts(self, option: list[str], job: Job) -> Mapping[str, int | None] | None:
        return requirements.pool_amounts(option)

    def array_variables(self, indexes: Sequence[int]) -> Mapping[str, str]:
        step = indexes.step if isinstance(indexes, range) else 1
        words = {
            "ID": '"$hb_index"',
            "MIN": indexes[0],
            "MAX": indexes[-1],
            "STEP": step,
            "COUNT": len(indexes),
        }
        return {f"SLURM_ARRAY_TASK_{name}": str(word) for name, word in words.items()}

    def for_wrappers(self, submission: SubmitCommand) -> SubmitCommand:
        return command.for_wrappers(submission)

    def submission(self, spec: SubmitSpec) -> SubmitCommand:
        return command.submission(spec)

    def submit_result(self, output: CommandResult) -> SubmitResult:
        return results.read(output)

    async def queue(self, run: RunCommand, prefix: str, known: Sequence[str]) -> list[SchedulerRow]:
        output = await run(squeue.command(self.separator))
        return await steps.run(squeue.read(output, self.separator, prefix, known))

    async def history(self, run: RunCommand, queries: Sequence[AccountingQuery]) -> list[SchedulerRow]:
        attempts = await self._attempts(run, queries, sacct.HISTORY, steps=False)
        return sacct.scheduler_rows(attempts or [], queries)

    async def usage(
        self, run: RunCommand, queries: Sequence[AccountingQuery]
    ) -> Mapping[Target, Usage] | None:
        attempts = await self._attempts(run, queries, usage.FIELDS, steps=True)
        return None if attempts is None else usage.read(attempts)

    async def _attempts(
        self, run: RunCommand, queries: Sequence[AccountingQuery], fields: Sequence[str], *, steps: bool
    ) -> list[sacct.Attempt] | None:
        if time.monotonic() < self._no_accounting_until:
            return None
        if not queries:
            return []
        searching = any(job.native_id is None for job in queries)
        for window in sacct.WINDOWS[sacct.WINDOWS.index(self._window) :]:
            self._window = window
            output = await run(sacct.command(queries, fields, self.separator, steps=steps, window=window))
            if not (searching and sacct.is_too_wide(output)):
                break
        if sacct.is_off(output):
            self._no_accounting_until = time.monotonic() + _RECHECK_ACCOUNTING_SECONDS
            return None
        return sacct.attempts(output, fields, self.separator, queries)

    async def control(
        self, run: RunCommand, action: Literal["cancel", "hold", "release"], targets: Sequence[Target]
    ) -> Mapping[Target, str]:
        return scancel.refusals(await run(scancel.command(action, targets)), targets) if targets else {}

    async def update(
        self, run: RunCommand, native_id: str, job: Job, changes: Changes, query: RunCommand | None = None
    ) -> None:
        await scontrol.apply(run, query or run, native_id, job, changes)

    async def version(self, run: RunCommand) -> str | None:
        output = await run("sbatch --version")
        match = re.search(r"^slurm\S* (\d\S*)", output.stdout, re.MULTILINE | re.IGNORECASE)
        return f"Slurm {match[1]}" if match and not output.status else None

    def signal_command(self, target: Target, signal: str) -> list[str]:
        return scancel.signal_command(target, signal)
