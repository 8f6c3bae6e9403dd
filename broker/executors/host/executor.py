"""The settings of a host, and the calls of queue.sh."""

import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from shlex import join, quote
from typing import Annotated, Literal

from more_itertools import chunked
from msgspec import Meta

from broker.config import Cluster, ConfigError, Positive, Section
from broker.executors.host import listing
from broker.executors.host.listing import MIB, QUEUE
from broker.executors.interface import (
    Accepted,
    AccountingQuery,
    CommandResult,
    Deferred,
    Executor,
    JobShell,
    Numbering,
    Rejected,
    RunCommand,
    SubmitCommand,
    SubmitResult,
    SubmitSpec,
    Target,
    Unclear,
    refuse_fields,
)
from broker.executors.inventory_reader import InventoryReader
from broker.executors.launch_plan import LaunchPlan
from broker.jobs.evidence import SchedulerRow, SchedulerState
from broker.messages import units
from broker.messages.inventory import Queue
from broker.messages.job import Changes, Job
from broker.messages.states import Code, Refusal
from broker.placement.inventory import Inventory
from broker.placement.requirements import CPUS, GPUS, MEMORY, Chunk, Option, Requirements, amounts
from broker.ssh.shell import remote_code

_SCRIPT = remote_code("executors/host/queue.sh")
_WHERE = "on a host with no scheduler"
_MAX_ARGUMENTS = 20_000
# The exit statuses of queue.sh, from sysexits.h. With each of them it has changed nothing.
_REFUSED, _UNAVAILABLE, _TRY_AGAIN = 64, 69, 75
# The dispatcher that starts a job may have been started long before, with another environment. So the
# submission passes its own variables and exported functions to queue.sh, which saves them for the job.
_SUBMIT = """
hb_through=hb_submit
hb_submit() {
    trap - HUP PIPE
    /bin/bash -c '{ builtin export -p; builtin export -pf; } >&3' 3>&1 >/dev/null 2>&1 | hb_queue "$@"
}"""

Device = Annotated[int, Meta(ge=0)] | Annotated[str, Meta(pattern=r"^[A-Za-z0-9-]{1,64}\Z")]


class Machine(Section, kw_only=True, frozen=True):
    """The `[clusters.NAME.machine]` table."""

    cpus: Positive | None = None
    gpus: Annotated[int, Meta(ge=0, le=64)] | list[Device] = 0  # This is a count, or the devices.
    lock_directory: Annotated[str, Meta(pattern="^/")] = "/tmp/hpc-broker-host"


def _function(machine: Machine) -> str:
    """Return the shell function `hb_queue`, which installs queue.sh if needed and then runs it."""
    devices = range(machine.gpus) if isinstance(machine.gpus, int) else machine.gpus
    gpus = " ".join(dict.fromkeys(map(str, devices)))
    settings = f"max_cpus={machine.cpus or ''} all_gpus=({gpus}) locks={quote(machine.lock_directory)}"
    text = f"#!/bin/bash -p\n{settings}\n{_SCRIPT}"
    name = f"queue-{hashlib.sha256(text.encode()).hexdigest()[:12]}"
    return f"""hb_queue() {{
    [ "$hb_spool/host/queue" -ef "$hb_spool/host/{name}" ] || (
        mkdir -p "$hb_spool/host/running" && cd "$hb_spool/host" && printf %s {quote(text)} >|new.$$ &&
        chmod 700 new.$$ && sync new.$$ && mv -f new.$$ {name} && ln -sf {name} queue
    ) || return {_TRY_AGAIN}
    /bin/bash -p "$hb_spool/host/{name}" "$@"
}}"""


def _size_arguments(job: Job) -> list[str]:
    """CPUs, MiB of memory, GPUs and seconds. Raises a Refusal for what needs a real scheduler."""
    asked, items = job.resources, job.array.items if job.array else []
    refuse_fields(job, _WHERE, "account", "qos", "reservation", "mail", "priority", "requeue")
    refuse_fields(job, _WHERE, "resources.tasks_per_socket", "resources.tasks_per_core")
    if (asked.nodes or 1) > 1:
        refuse_fields(job, _WHERE, "resources.nodes")
    if any("CUDA_VISIBLE_DEVICES" in env for env in (job.env, *(item.env for item in items))):
        raise Refusal(Code.UNSUPPORTED, f"`env.CUDA_VISIBLE_DEVICES` cannot be used {_WHERE}")
    cpus = 0 if job.exclusive else (asked.tasks or asked.tasks_per_node or 1) * (asked.cpus_per_task or 1)
    memory = units.mebibytes(asked.memory) if asked.memory else 0
    walltime = units.parse_duration(asked.walltime) if asked.walltime else 0
    return [str(number) for number in (cpus, memory, asked.gpus or 0, walltime)]


class Host(Executor):
    tried_versions = ("Linux",)
    requeues = False
    job_shell = JobShell(
        native_id="$HPC_HOST_JOB_ID",
        own_id="$HPC_HOST_JOB_ID",
        index="$HPC_HOST_INDEX",
        submit_dir_variable="HPC_HOST_WORKDIR",
        cpu_variables=("HPC_HOST_CPUS",),
        signals_by_file=True,
    )

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        if cluster.fallback_hosts:
            # Another machine would not find the jobs' processes, and would take them for dead.
            raise ConfigError(f"{cluster.host} has no scheduler, so it cannot have `fallback_hosts`")
        self._function = _function(cluster.section("machine", Machine))
        self.submit_prelude = self._function + _SUBMIT

    async def call(self, run: RunCommand, *arguments: str) -> CommandResult:
        return await run(f"require_spool; {self._function}; hb_queue {join(arguments)}")

    def submission(self, spec: SubmitSpec) -> SubmitCommand:
        job, indexes = spec.job, spec.array.values if spec.array else [0]
        throttle = (spec.array and spec.array.max_running) or len(indexes)
        start_at = math.ceil(job.start_at.timestamp()) if job.start_at else 0
        head = [job.queue or QUEUE, int(spec.hold), spec.tag, len(indexes), throttle, start_at]
        return SubmitCommand(
            argv=["submit", *map(str, head), *_size_arguments(job)],
            numbering=Numbering.counting(indexes) if len(indexes) > 1 else Numbering(indexes[0], plain=True),
        )

    def submit_result(self, output: CommandResult) -> SubmitResult:
        if submitted := re.search(r"^submitted (\d+)$", output.stdout, re.MULTILINE):
            return Accepted(submitted[1])
        if output.status in (_UNAVAILABLE, _TRY_AGAIN):
            return Deferred(output.words, down=output.status == _UNAVAILABLE)
        return Rejected(output.words) if output.status == _REFUSED else Unclear(output.words)

    async def queue(self, run: RunCommand, prefix: str, known: Sequence[str]) -> list[SchedulerRow]:
        # Each site has a queue of its own, so every row is ours and `prefix` is not needed.
        return listing.read(await self.call(run, "list"))[1]

    async def history(self, run: RunCommand, queries: Sequence[AccountingQuery]) -> list[SchedulerRow]:
        folders = chunked((job.log_dir for job in queries), _MAX_ARGUMENTS)
        return [row for some in folders for row in listing.read(await self.call(run, "history", *some))[1]]

    async def control(
        self, run: RunCommand, action: Literal["cancel", "hold", "release"], targets: Sequence[Target]
    ) -> Mapping[Target, str]:
        named = {it.native_id + ("" if it.index is None else f".{it.index}"): it for it in targets}
        lines = []
        for some in chunked(named, _MAX_ARGUMENTS):
            refused = (await self.call(run, action, *some)).checked()
            lines += [line.partition(" ") for line in refused.splitlines()]
        return {named[name]: words for name, _, words in lines if name in named}

    async def update(
        self, run: RunCommand, native_id: str, job: Job, changes: Changes, query: RunCommand | None = None
    ) -> None:
        job = changes.applied(job)
        output = await self.call(run, "update", native_id, job.queue or QUEUE, *_size_arguments(job))
        if output.status == _REFUSED:
            raise Refusal(Code.CONFLICT, output.words)
        output.checked()

    async def version(self, run: RunCommand) -> str | None:
        system = (await run("uname -sr")).stdout.strip()
        return system if system.startswith("Linux") else None


class HostInventoryReader(InventoryReader):
    async def listing(self, run: RunCommand, thorough: bool) -> Inventory:
        node, rows = listing.read(await Host(self.cluster).call(run, "list"))
        waiting = [
            (len(row.indexes or [0]), row.record.cpus or 1)
            for row in rows
            if row.state is SchedulerState.QUEUED and row.record
        ]
        queue = Queue(
            name=QUEUE,
            state="open",
            native_state="open",
            default=True,
            nodes=1,
            pending=sum(tasks for tasks, _ in waiting),
            pending_cpus=sum(tasks * cpus for tasks, cpus in waiting),
        )
        return Inventory(nodes=[node], queues=[queue])

    def requirements(self, plan: LaunchPlan, inventory: Inventory) -> Requirements:
        _, queue, *_, cpus, memory, gpus, walltime = plan.submission.argv
        needs = {CPUS: int(cpus) or 1, MEMORY: int(memory) * MIB, GPUS: int(gpus)}
        chunk = Chunk(each=amounts(needs), exclusive=cpus == "0")
        return Requirements(options=(Option(queue=queue, parts=(chunk,), walltime=int(walltime) or None),))
