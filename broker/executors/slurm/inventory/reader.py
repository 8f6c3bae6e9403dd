"""Listing a Slurm cluster: its nodes, partitions, licences and everyone's jobs."""

import asyncio
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping

from broker.config import Cluster
from broker.executors import unreadable
from broker.executors.interface import CommandResult, Deferred, Rejected, RunCommand, SchedulerError
from broker.executors.inventory_reader import DryRun, InventoryReader, ask, count, number
from broker.executors.launch_plan import LaunchPlan
from broker.executors.slurm import states, values
from broker.executors.slurm.inventory import limits, requirements
from broker.executors.slurm.inventory.notation import generic_resources, hosts, pairs
from broker.executors.slurm.sbatch import command, results
from broker.jobs.caps import SubmitLimits
from broker.messages import index_ranges
from broker.messages.inventory import Capacity, Node, NodeState, Queue, QueueState
from broker.placement.inventory import Attributes, Inventory, occupancy
from broker.placement.requirements import Requirements

# -d adds the generic resources in use. Without -o, free text has lines of its own.
_NODES = {"nodes": "scontrol -a -d show node", "partitions": "scontrol -a -o show partition"}
_JOBS = {"jobs": "SLURM_BITSTR_LEN=0 squeue -a -h -t PD,R,S,CF -o '%T|%P|%C|%K|%N|%r'"}
_EXTRAS = {"licences": "scontrol -o show licenses", "reservations": "scontrol -o show reservation"}

# With -a, a controller shows every login the same nodes, unless `PrivateData` names one of these.
_HIDDEN = re.compile("nodes|partitions|reservations", re.IGNORECASE)
_WHOSE_VIEW = re.compile(r"^(ClusterName|SlurmctldHost\S*|SlurmctldPort|PrivateData) += (.*)$", re.MULTILINE)

_FIELD = re.compile(
    r" (CPUAlloc|CPUEfctv|CPUTot|CPULoad|AvailableFeatures|Gres|GresUsed|RealMemory|AllocMem|MemSpecLimit"
    r"|Sockets|Boards|State|TmpDisk|Partitions|AllocTRES)=(\S*)"
)
_FREE_TEXT = re.compile(r"\n +(OS|Reason|Comment|Extra)=(.*)")
_STAMP = re.compile(r" \[[^\[\]]*@[^\[\]]*\]$")
_QUEUE_STATES: dict[str, QueueState] = {
    "UP": "open",
    "DOWN": "stopped",
    "DRAIN": "disabled",
    "INACTIVE": "disabled",
}
_NODE_AMOUNTS = ("CPUAlloc", "RealMemory", "AllocMem")
# What scontrol says in place of an empty list, such as "No reservations in the system".
_NOTHING = re.compile(r"\s*(?:No \w+ (?:in the system|configured in Slurm\.?))?\s*")
_WAITS_FOR_ROOM = ("None", "Resources", "Priority", "Nodes required", "ReqNodeNotAvail")
MIB = 1024**2


class SlurmInventoryReader(InventoryReader):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._settings: dict[str, str] = {}

    async def listing(self, run: RunCommand, thorough: bool) -> Inventory:
        if thorough or not self._settings:
            self._settings = await ask(run, limits.NEEDED, limits.OPTIONAL)
        answers = self._settings | await ask(run, _NODES, _EXTRAS)
        answers |= await ask(run, _JOBS, limits.usage_commands(self._settings))
        return await asyncio.to_thread(read, answers)

    def limits(self, plan: LaunchPlan, inventory: Inventory | None) -> SubmitLimits:
        return requirements.limits(plan.submission, inventory)

    def shared_as(self, line: str) -> str | None:
        config = dict(_WHOSE_VIEW.findall(self._settings.get("config", "")))
        if _NODES["nodes"] not in line or _HIDDEN.search(config.get("PrivateData", "nodes")):
            return None
        return repr(config)

    def requirements(self, plan: LaunchPlan, inventory: Inventory) -> Requirements:
        return requirements.read(plan.submission, inventory)

    async def dry_run(self, run: RunCommand, plan: LaunchPlan) -> DryRun:
        submission = command.for_wrappers(plan.submission)
        script = shlex.join(["printf", r"%s\n", "#!/bin/sh", *submission.header, "exit 0"])
        # A site's wrapper around sbatch may want a file.
        output = await run(
            f'(file=$(mktemp) || exit; trap \'rm -f "$file"\' EXIT; {script} >>"$file" &&'
            f' {shlex.join(submission.argv)} --test-only "$file")'
        )
        if not output.status:
            return DryRun("now", output.words)
        words = output.stderr.replace("allocation failure:", "sbatch: error: Batch job submission failed:")
        match results.read(CommandResult(output.status, "", words)):
            case Rejected():
                return DryRun("never", output.words)
            case Deferred(down=False):
                return DryRun("later", output.words)
        raise SchedulerError(output.words)


def read(answers: Mapping[str, str]) -> Inventory:
    rows = list(_job_rows(answers["jobs"]))
    jobs: Counter[str] = Counter()
    for names, alike in Counter(row[4] for row in rows if row[0] != "PENDING").items():
        for name in hosts(names):
            jobs[name] += alike
    before, *records = f"\n{answers['nodes']}".split("\nNodeName=")
    if not records and not _NOTHING.fullmatch(before):
        unreadable.report("scontrol show node", before.strip())
    nodes = [_node(record, jobs) for record in records]
    partitions = _objects(answers["partitions"], "PartitionName")
    settings, shared = limits.read(answers)
    settings["partition"] = partitions
    settings["reservation"] = {
        name: {key: fields.get(key, "") for key in ("Nodes", "PartitionName", "State")}
        for name, fields in _objects(answers.get("reservations", ""), "ReservationName").items()
    }
    settings["known"] = {"": {name: "yes" for name in _EXTRAS if name in answers}}
    for name, fields in _objects(answers.get("licences", ""), "LicenseName").items():
        total, free = count(fields.get("Total")), count(fields.get("Free"))
        if total is None or free is None:
            unreadable.report("scontrol show licenses", _quoted(fields, "LicenseName", "Total", "Free"))
        shared[f"licences of {name}"] = Capacity(total, free)
    groups = answers["groups"].split()
    queues = {name: _queue(name, fields, groups) for name, fields in partitions.items()}
    _count_jobs(queues, rows)
    return Inventory(nodes=nodes, queues=list(queues.values()), shared=shared, settings=settings)


def _job_rows(text: str) -> Iterator[list[str]]:
    for line in filter(None, text.splitlines()):
        row = line.split("|", 5)
        if len(row) != 6 or not states.is_known(row[0]) or values.amount(row[2]) is None:
            unreadable.report("squeue", line)
        if len(row) == 6:
            yield row


def _objects(text: str, key: str) -> dict[str, Attributes]:
    found = {}
    for line in text.splitlines():
        if key in (fields := pairs(line)):
            found[fields[key]] = fields
        elif not _NOTHING.fullmatch(line):
            unreadable.report("scontrol", line)
    return found


def _quoted(fields: Attributes, *keys: str) -> str:
    """The fields that matter. A whole record is too long for a warning."""
    return " ".join(f"{key}={fields.get(key, '')}" for key in keys)


def _node(record: str, jobs: Counter[str]) -> Node:
    text = dict(_FREE_TEXT.findall(record))
    name, fields = record.split(None, 1)[0], dict(_FIELD.findall(_FREE_TEXT.sub("", record)))
    cpus = count(fields.get("CPUEfctv") or fields.get("CPUTot"))
    if cpus is None or "State" not in fields:
        unreadable.report("scontrol show node", f"NodeName={record}")
        raise SchedulerError(f"cannot read scontrol's record of node {name[:80]}")
    free = max(0, cpus - (count(fields.get("CPUAlloc")) or 0))
    state = _state(fields["State"], cpus, free)
    new_state = state == "unknown" and not fields["State"].startswith("UNKNOWN")
    if new_state or any(count(fields.get(key)) is None for key in _NODE_AMOUNTS):
        unreadable.report("scontrol show node", f"NodeName={name} {_quoted(fields, 'State', *_NODE_AMOUNTS)}")
    memory = ((count(fields.get("RealMemory")) or 0) - (count(fields.get("MemSpecLimit")) or 0)) * MIB
    has, used = generic_resources(fields.get("Gres", "")), generic_resources(fields.get("GresUsed", ""))
    gpus_used = used.get("gpu") or values.allocation(fields.get("AllocTRES", ""))[1] or 0
    resources = {
        kind: Capacity(total, max(0, total - used.get(kind, 0)))
        for kind, total in has.items()
        if kind != "gpu"
    }
    if disk := count(fields.get("TmpDisk")):
        resources[requirements.DISK] = Capacity(disk * MIB)
    return Node(
        name=name,
        state=state,
        native_state=fields["State"],
        note=_STAMP.sub("", text.get("Reason", "").strip()) or values.text(text.get("Comment", "").strip()),
        cpus=cpus,
        free_cpus=free,
        memory_bytes=memory,
        free_memory_bytes=max(0, memory - (count(fields.get("AllocMem")) or 0) * MIB),
        gpus=has.get("gpu", 0),
        free_gpus=max(0, has.get("gpu", 0) - gpus_used),
        gpu_model=",".join(kind[4:] for kind in has if kind.startswith("gpu:")) or None,
        mics=has.get("mic"),
        sockets=count(fields.get("Sockets")),
        numa_boards=count(fields.get("Boards")),
        features=_listed(fields.get("AvailableFeatures", "")),
        load=number(fields.get("CPULoad")),
        queues=_listed(fields.get("Partitions", "")),
        jobs=jobs[name],
        resources=resources,
    )


def _listed(field: str) -> list[str]:
    return field.split(",") if values.text(field) else []


def _state(native: str, cpus: int, free: int) -> NodeState:
    flags = set(re.findall(r"[A-Z_]+|\*", native))
    if flags & {"DOWN", "NOT_RESPONDING", "*", "ERROR"} and not (
        # A node that is switched off to save power, or still starting, comes when a job needs it.
        "DOWN" not in flags and any(flag.startswith("POWER") for flag in flags)
    ):
        return "down"
    if flags & {"DRAIN", "FAIL", "FUTURE", "INVALID_REG", "REBOOT_ISSUED"}:
        return "offline"
    if flags & {"RESERVED", "MAINT", "MAINTENANCE"}:
        return "reserved"
    return occupancy(cpus, free) if flags & {"IDLE", "MIXED", "ALLOCATED", "COMPLETING"} else "unknown"


def _queue(name: str, fields: Attributes, groups: list[str]) -> Queue:
    permitted = fields.get("AllowGroups", "ALL").split(",")
    limit = values.seconds(fields.get("MaxTime", ""))
    unlimited = fields.get("MaxTime") == "UNLIMITED"
    if fields.get("State") not in _QUEUE_STATES or (limit is None and not unlimited):
        unreadable.report("scontrol show partition", _quoted(fields, "PartitionName", "State", "MaxTime"))
    return Queue(
        name=name,
        state=_QUEUE_STATES.get(fields.get("State", ""), "disabled"),
        native_state=fields.get("State", ""),
        default=fields.get("Default") == "YES",
        allowed=not {"ALL", *groups}.isdisjoint(permitted)
        and (fields.get("RootOnly") != "YES" or "root" in groups),
        nodes=count(fields.get("TotalNodes")),
        max_walltime_seconds=int(limit) if limit else None,
        min_nodes=count(fields.get("MinNodes")) or None,
        max_nodes=count(fields.get("MaxNodes")),
    )


def _count_jobs(queues: Mapping[str, Queue], rows: list[list[str]]) -> None:
    running, pending, wanted = Counter[str](), Counter[str](), Counter[str]()
    for state, partitions, cpus, indexes, _, reason in rows:
        # A long list is cut short with dots, and a throttle follows it.
        listed = indexes.partition("%")[0].strip("[].,-:")
        tasks = (
            sum(map(len, index_ranges.parse(listed) or index_ranges.parse(listed.rpartition(",")[0]) or []))
            or 1
        )
        for name in partitions.split(","):
            (pending if state == "PENDING" else running)[name] += tasks
            if state == "PENDING" and reason.startswith(_WAITS_FOR_ROOM):
                wanted[name] += tasks * (values.amount(cpus) or 1)
    for name, queue in queues.items():
        queue.running, queue.pending, queue.pending_cpus = running[name], pending[name], wanted[name]
