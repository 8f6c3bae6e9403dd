"""Changing a submitted job, wholly or not at all.

`scontrol update` applies keys one by one and stops at the first that it refuses. So keys that are likely
to be refused go first, alone, and after any refusal what has changed is put back.
"""

import shlex
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache

from msgspec import Struct

from broker.executors import unreadable
from broker.executors.interface import RunCommand, SchedulerError, Target
from broker.executors.slurm import indexes, scancel, states, values
from broker.executors.slurm.sbatch import directives, flags, options
from broker.jobs.evidence import SchedulerState
from broker.messages import units
from broker.messages.job import Changes, Job
from broker.messages.slurm import SlurmOptions
from broker.messages.states import Code, Refusal

Settings = dict[str, str]

_NO_KEY = ("resources.tasks_per_socket", "resources.tasks_per_core", "resources.gpus")
# scontrol's keys, and the squeue fields that show them.
_SHOWN = {
    "Partition": "Partition",
    "QOS": "QOS",
    "TimeLimit": "TimeLimit",
    "NumTasks": "NumTasks",
    "TasksPerNode": "NTPerNode",
    "CPUsPerTask": "cpus-per-task",
    "NumCPUs": "NumCPUs",
    "MinCPUsNode": "MinCpus",
}
_FIELDS = ("ArrayJobID", "ArrayTaskID", "HetJobID", "State", "NumNodes", "MaxNodes", *_SHOWN.values())
_MEMORY = "MinMemoryNode"
_LAYOUT = {"NumNodes", "NumTasks", "TasksPerNode", "CPUsPerTask"}

# sbatch wrote the old counts into the job's environment, where srun would find them.
IN_THE_JOB = """\
hb_tasks=$(($(echo "$SLURM_TASKS_PER_NODE" | sed 's/(x/*/g; s/)//g; s/,/+/g')))
[ -z "${SLURM_NTASKS-}" ] || export SLURM_NTASKS="$hb_tasks" SLURM_NPROCS="$hb_tasks"
[ -z "${SLURM_NTASKS_PER_NODE-}" ] || export SLURM_NTASKS_PER_NODE="${SLURM_TASKS_PER_NODE%%[(,]*}"
"""


class _Part(Struct):
    """An unfinished job, task or range of tasks."""

    name: str
    pending: bool
    least_nodes: int
    most_nodes: int
    settings: Settings


async def apply(run: RunCommand, query: RunCommand, native_id: str, job: Job, changes: Changes) -> None:
    for field in changes.named():
        if field in _NO_KEY:
            raise Refusal(Code.UNSUPPORTED, f"`changes.{field}`: Slurm cannot change it after submission")
    after = changes.applied(job)
    flags.check(after)
    before = await _parts(query, native_id)
    if not before:
        raise Refusal(Code.CONFLICT, "Job has already finished")
    scripted = dict(map(options.split, directives.read(job.script).options))
    if before[0].pending and not (job.resources.nodes or job.resources.max_nodes or "nodes" in scripted):
        before[0].least_nodes = before[0].most_nodes = 1  # squeue shows only a guess.
    wanted = _settings(changes, before[0])
    if before[0].pending and wanted.keys() & _LAYOUT:
        wanted |= _totals(after, scripted, wanted, before[0].settings)
    for name, settings in _steps(native_id, wanted, before):
        if words := await _send(run, native_id, name, settings):
            left = await _restore(run, query, native_id, before, wanted)
            raise Refusal(Code.CONFLICT, words + (f"; Slurm kept the new {', '.join(left)}" if left else ""))


def _settings(changes: Changes, now: _Part) -> Settings:
    need = changes.resources
    settings = {
        "Partition": changes.queue,
        "QOS": changes.qos,
        "TimeLimit": need.walltime,
        "NumTasks": need.tasks,
        "TasksPerNode": need.tasks_per_node,
        "CPUsPerTask": need.cpus_per_task,
        _MEMORY: need.memory and units.mebibytes(need.memory),
    }
    if need.nodes or need.max_nodes:
        least = need.nodes or min(now.least_nodes, need.max_nodes or 1)
        most = need.max_nodes or (max(now.most_nodes, least) if now.most_nodes > now.least_nodes else least)
        settings["NumNodes"] = f"{least}-{most}" if now.pending else least
    return {key: str(value) for key, value in settings.items() if value}


def _totals(job: Job, scripted: Settings, wanted: Settings, now: Settings) -> Settings:
    """Work out the task and CPU counts that sbatch would derive from the new values.

    scontrol does not derive them, and could leave three tasks on one CPU.
    """
    own, new = job.slurm or SlurmOptions(), now | wanted
    tasks, per_node, cpus = (
        values.amount(new[key]) or 0 for key in ("NumTasks", "TasksPerNode", "CPUsPerTask")
    )
    totals = {}
    if wanted.keys() & {"NumNodes", "TasksPerNode"}:
        least, most = map(int, new["NumNodes"].split("-"))
        fixed = job.resources.tasks or "ntasks" in scripted
        tasks = max(tasks, least) if fixed else least * (per_node or 1)
        # A job that gives only a range of nodes gets one task on each. Setting NumTasks for it would limit it
        # to the low end of that range.
        if fixed or per_node or least == most:
            totals["NumTasks"] = tasks
    if not own.overcommit and "overcommit" not in scripted:
        floor = own.min_cpus_per_node or values.number(scripted.get("mincpus", "")) or 1
        totals["MinCPUsNode"] = max((per_node or 1) * (cpus or 1), floor)
        totals["NumCPUs"] = max(tasks * (cpus or 1), floor)
    return {key: str(value) for key, value in totals.items()}


def _steps(native_id: str, wanted: Settings, parts: list[_Part]) -> list[tuple[str, Settings]]:
    steps = []
    # Once a running job's time limit or node count is lowered, it cannot be raised again. So the changes that
    # Slurm may refuse are tried first.
    if started := next((part for part in parts if not part.pending), None):
        refusable = {key: value for key, value in wanted.items() if key != "TimeLimit"}
        if int(refusable.get("NumNodes", "0").partition("-")[0]) <= started.least_nodes:
            refusable.pop("NumNodes", None)
        if refusable != wanted or len(parts) > 1:
            steps.append((started.name, refusable))
    # Only Slurm's operators may set TasksPerNode, so it is tried before the rest. The other settings go in
    # one command, because Slurm checks its limits against their combined result.
    steps.append((native_id, {key: wanted[key] for key in wanted if key == "TasksPerNode"}))
    steps.append((native_id, {key: wanted[key] for key in wanted if key not in ("TasksPerNode", _MEMORY)}))
    # Memory goes last because it cannot be put back: squeue does not say whether the old figure was per node
    # or per CPU.
    steps.append((native_id, {key: wanted[key] for key in wanted if key == _MEMORY}))
    return [(name, settings) for name, settings in steps if settings]


def _command(name: str, settings: Settings) -> str:
    return shlex.join(["scontrol", "update", f"JobId={name}", *(f"{k}={v}" for k, v in settings.items())])


async def _send(run: RunCommand, native_id: str, name: str, settings: Settings) -> str | None:
    output = await run(_command(name, settings))
    if (
        "Invalid" in output.stderr
        and " for job " not in output.stderr
        and f"{native_id}_" not in output.stderr
    ):
        return output.words  # scontrol itself would not take a value.
    return scancel.refusals(output, [Target(native_id)]).get(Target(native_id))


async def _restore(
    run: RunCommand, query: RunCommand, native_id: str, before: list[_Part], wanted: Settings
) -> list[str]:
    """Put back what a refused update changed, and name the keys for which that failed."""

    def changed(parts: list[_Part]) -> list[tuple[str, Settings]]:
        old = {part.name: part.settings for part in before}
        # A task that has left its range in the meantime had the settings of that range before.
        pairs = ((part, old.get(part.name, before[0].settings)) for part in parts)
        undo = [
            (part.name, {key: was[key] for key in wanted if was.get(key) != part.settings.get(key)})
            for part, was in pairs
        ]
        return [(name, settings) for name, settings in undo if settings]

    if undo := changed(await _parts(query, native_id)):
        await run("; ".join(_command(name, settings) for name, settings in undo))
        undo = changed(await _parts(query, native_id))
    return sorted({key for _, settings in undo for key in settings})


@lru_cache(maxsize=1)
def _rows_by_id(listing: str) -> Mapping[str, list[list[str]]]:
    """Many updates may share one listing, so it is split only once."""
    rows = defaultdict(list)
    for line in listing.splitlines():
        native_id, *fields = line.split("|")
        rows[native_id].append(fields[:-1])
        if line and not native_id.isdecimal():
            unreadable.report("squeue", line)
    return dict(rows)


async def _parts(query: RunCommand, native_id: str) -> list[_Part]:
    """The job's unfinished parts, pending ones first."""
    layout = ",".join(f"{field}:|" for field in _FIELDS)
    output = await query(
        f'{values.FORMATS} squeue --noheader --all --states=all --user="$me" --Format={shlex.quote(layout)}'
    )
    if output.status:
        raise SchedulerError(f"squeue: {output.words}")
    parts = []
    for fields in _rows_by_id(output.stdout).get(native_id, ()):
        if len(fields) != len(_FIELDS) - 1:
            unreadable.report("squeue", row := "|".join([native_id, *fields]))
            raise SchedulerError(f"squeue: cannot read the row {row[:200]!r}")
        tasks, leader, state, nodes, max_nodes, *shown = fields
        if values.number(leader):
            raise Refusal(Code.UNSUPPORTED, "`changes`: a job with `#SBATCH hetjob` cannot be updated")
        if states.is_over(state) or state == "COMPLETING":
            continue
        pending = states.scheduler_state(state) in (SchedulerState.QUEUED, SchedulerState.HELD)
        least = values.amount(nodes.partition("-")[0]) or 1
        most = max(values.amount(max_nodes) or 0, least) if pending else least
        settings = dict(zip(_SHOWN, shown, strict=True)) | {"NumNodes": f"{least}-{most}"}
        name = scancel.name(native_id, indexes.parse(tasks).values if values.text(tasks) else None)
        parts.append(_Part(name, pending, least, most, settings))
    return sorted(parts, key=lambda part: not part.pending)
