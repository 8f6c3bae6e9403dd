"""Listing a Grid Engine cell: its hosts with their queue instances, and everyone's waiting jobs."""

import asyncio
import html
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from msgspec import Struct

from broker.config import Cluster
from broker.executors import unreadable
from broker.executors.interface import Accepted, Deferred, Rejected, RunCommand, SchedulerError
from broker.executors.inventory_reader import DryRun, InventoryReader, ask, count, number
from broker.executors.launch_plan import LaunchPlan
from broker.executors.sge import qsub, values
from broker.executors.sge.inventory import qconf, requirements
from broker.executors.sge.inventory.qconf import LIMITS, LOAD_VALUES, Complexes, Settings, assignments
from broker.executors.sge.settings import GridEngineNames
from broker.jobs.caps import SubmitLimits
from broker.messages import index_ranges
from broker.messages.inventory import Capacity, Node, NodeState, ParallelEnvironment, Queue, QueueState
from broker.placement.inventory import Inventory, occupancy
from broker.placement.requirements import Requirements, slots_in

# qhost describes a job once for each of its slots, in eight lines. Its number is enough.
_HOSTS = (
    "qhost -F -q -j -xml | "
    "awk '/<jobvalue|<\\/job>/ { next } /<job / && $0 == last { next } { print; last = $0 }'"
)
_PENDING = (
    "qstat -xml -r -s p -u '*' | grep -E '<(job_list|state|slots|tasks|hard_req_queue)[ >]|^</job_info'"
)
_VALUE = re.compile(r"<(?:host|queue)value [^>]*?\bname='(\w+)'>([^<]*)")
_RESOURCE = re.compile(r"<resourcevalue name='([^']*)' dominance='(\w)(\w)'>([^<]*)")
_JOB = re.compile(r"<job name='(\d+)'")
_ELEMENT = re.compile(r"<(\w+)>([^<]*)<")
_STATE = re.compile("[aAcCdDEosSuPN]*")
_CLOSED: dict[str, QueueState] = {
    **dict.fromkeys("dD", "disabled"),
    **dict.fromkeys("sSC", "suspended"),
    **dict.fromkeys("Eco", "stopped"),
    **dict.fromkeys("aA", "load_alarm"),
}
# qconf shows one host at a time, so the capacities of busy hosts are learnt over several listings.
_HOSTS_PER_LISTING = 50
_UNKNOWN_RESOURCE = re.compile(r"requests unknown resource \(")


class Host(Struct, gc=False):
    name: str
    values: dict[str, str]
    resources: list[tuple[str, str, str, str]]  # Each has a name, a level, a source and a value.
    instances: dict[str, dict[str, str]]  # The keys here and in `jobs` are queues.
    jobs: dict[str, list[str]]

    @property
    def idle(self) -> bool:
        return not any(
            count(it.get(key)) for it in self.instances.values() for key in ("slots_used", "slots_resv")
        )

    @property
    def consumables(self) -> dict[str, str]:
        return {name: value for name, level, source, value in self.resources if level + source == "hc"}


class GridEngineInventoryReader(InventoryReader):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._names = cluster.section("sge", GridEngineNames)
        self._settings: dict[str, str] = {}
        # This has the capacity of each host's consumable resources.
        self._capacities: dict[str, dict[str, str]] = {}
        # The capacities of these hosts were learnt before the settings were last read.
        self._outdated: dict[str, None] = {}

    async def listing(self, run: RunCommand, thorough: bool) -> Inventory:
        text = (await ask(run, {"hosts": _HOSTS})).get("hosts", "")
        if not text.rstrip().endswith("</qhost>"):
            raise SchedulerError(_complaint(text) or "qhost gave no complete answer")
        hosts = await asyncio.to_thread(read_hosts, text)
        queues = {queue for host in hosts for queue in host.instances}
        known = set(re.findall(r"^qname +(\S+)", self._settings.get("queues", ""), re.MULTILINE))
        if thorough or not queues <= known or not self._settings:
            self._settings = await ask(run, qconf.NEEDED, qconf.OPTIONAL)
            self._outdated |= dict.fromkeys(self._capacities)
        asked = self._learn(hosts)
        optional = {
            f"host{n}": f"SGE_SINGLE_LINE=1 qconf -se {shlex.quote(name)}" for n, name in enumerate(asked)
        }
        if "limit" in self._settings.get("quotas", ""):
            optional["usage"] = "qquota -xml"
        answers = self._settings | await ask(run, {"pending": _PENDING}, optional)
        for n, name in enumerate(asked):
            for fields in qconf.objects(answers.get(f"host{n}", ""), "hostname").values():
                self._capacities[name] = assignments(fields.get("complex_values", ""))
            self._outdated.pop(name, None)
        # A capacity that may have been raised since must not rule a job out.
        sure = {name: it for name, it in self._capacities.items() if name not in self._outdated}
        return await asyncio.to_thread(read, hosts, answers, sure, self._names)

    def _learn(self, hosts: Sequence[Host]) -> list[str]:
        """Learn capacities from idle hosts, and return the hosts that qconf must be asked about.

        qhost shows only how much of a resource is left, which is the whole capacity only on an idle host.
        """
        busy = []
        for host in hosts:
            if host.name == "global" or not (left := host.consumables):
                continue
            if host.idle:
                self._capacities[host.name] = left
                self._outdated.pop(host.name, None)
            elif host.name in self._outdated or not left.keys() <= self._capacities.get(host.name, {}).keys():
                busy.append(host.name)
        return busy[:_HOSTS_PER_LISTING]

    def shared_as(self, line: str) -> str | None:
        """Grid Engine has no setting that hides a host from a user."""
        return "everyone" if _HOSTS in line else None

    def limits(self, plan: LaunchPlan, inventory: Inventory | None) -> SubmitLimits:
        return qconf.limits(inventory)

    def requirements(self, plan: LaunchPlan, inventory: Inventory) -> Requirements:
        return requirements.read(plan.submission.argv, inventory, self._names)

    async def dry_run(self, run: RunCommand, plan: LaunchPlan) -> DryRun:
        """`-w p` checks against the cell as it is, and `-w v` against the cell with no jobs."""
        words = ""
        for level in "pv":
            # These flags go last, since the last -w counts. The job is held in case a site's verification
            # script drops -w and it is really submitted.
            output = await run(f"echo 'exit 0' | {shlex.join([*plan.submission.argv, '-h', '-w', level])}")
            lines = f"{output.stdout}\n{output.stderr}".splitlines()
            said = "\n".join(line for line in lines if line.strip() not in ("", "Exiting."))[-2000:]
            submit_result = qsub.submit_result(output)
            if isinstance(submit_result, Accepted):
                await run(f"qdel {submit_result.native_id}")
                raise SchedulerError("qsub submitted the job instead of verifying it; it was deleted")
            if not output.status:
                return DryRun("later", words) if words else DryRun("now", said)
            if isinstance(submit_result, Deferred) and not submit_result.down:
                return DryRun("later", said)
            if not isinstance(submit_result, Rejected):
                raise SchedulerError(said)
            # `-w v` knows no load values, such as mem_free.
            if words and _UNKNOWN_RESOURCE.search(said) and not _UNKNOWN_RESOURCE.search(words):
                return DryRun("later", words)
            words = said
        return DryRun("never", words)


def _complaint(text: str) -> str:
    return " ".join(re.sub(r"<[^>]*>", " ", text[-2000:]).split()) if "<host " not in text else ""


def read_hosts(text: str) -> list[Host]:
    hosts = []
    if "<host name='" not in text:  # There is always the host named `global`.
        unreadable.report("qhost", text)
    for record in text.split("<host name='")[1:]:
        head, *queues = record.split("<queue name='")
        named = {queue.partition("'")[0]: queue for queue in queues}
        instances = {name: dict(_VALUE.findall(queue)) for name, queue in named.items()}
        jobs = {name: _JOB.findall(queue) for name, queue in named.items()}
        name = head.partition("'")[0]
        for queue, fields in instances.items():
            row = {"queue": f"{queue}@{name}"} | fields
            if missing := {"slots", "slots_used"} - fields.keys():
                unreadable.report_fields("qhost", row, *sorted(missing))
            unreadable.check(
                "qhost", row, {"slots": count, "slots_used": count, "state_string": _STATE.fullmatch}
            )
        hosts.append(Host(name, dict(_VALUE.findall(head)), _RESOURCE.findall(head), instances, jobs))
    return hosts


def read(
    hosts: Sequence[Host],
    answers: Mapping[str, str],
    capacities: Mapping[str, Mapping[str, str]],
    names: GridEngineNames,
) -> Inventory:
    if not answers["pending"].rstrip().endswith("</job_info>"):
        raise SchedulerError("qstat gave no complete answer")
    real = [host for host in hosts if host.name != "global"]
    members: defaultdict[str, list[Host]] = defaultdict(list)
    for host in real:
        for queue in host.instances:
            members[queue].append(host)
    settings, shared = qconf.read(answers, {q: [h.name for h in it] for q, it in members.items()})
    complexes = Complexes(settings, names)
    cell = settings["global"][""]
    for name, _, source, text in (it for host in hosts if host.name == "global" for it in host.resources):
        if source == "c":
            total = complexes.amount(name, cell.get(name, ""))
            shared[complexes.key(name)] = Capacity(total, complexes.amount(name, text))
        else:
            # A load value may change before the job starts, so it matches any request.
            cell[name] = text if source == "f" else "*"
    nodes = [_node(host, complexes, capacities.get(host.name, {})) for host in real]
    _add_host_resources(real, nodes, complexes, settings)
    queues = [_queue(name, members[name], settings) for name in settings["queue"]]
    _count_pending(queues, answers["pending"])
    environments = [
        ParallelEnvironment(
            name=name,
            slots=count(fields["slots"]) or 0,
            allocation_rule=fields["allocation_rule"],
            queues=[
                queue.name
                for queue in queues
                if any(name in it["pe_list"].split() for it in qconf.variants(settings, queue.name))
            ],
        )
        for name, fields in settings["environment"].items()
    ]
    return Inventory(
        nodes=nodes, queues=queues, parallel_environments=environments, shared=shared, settings=settings
    )


def _closed(letters: str) -> QueueState | None:
    # A host that does not report raises the load alarm too.
    letters = letters.replace("a", "") if "u" in letters else letters
    return next((state for letter, state in _CLOSED.items() if letter in letters), None)


def _node(host: Host, complexes: Complexes, capacities: Mapping[str, str]) -> Node:
    resources: dict[str, Capacity] = {}
    closed: dict[str, QueueState] = {}
    cpus = free = reserved = 0
    for queue, fields in host.instances.items():
        total, used, kept = (count(fields.get(key)) or 0 for key in ("slots", "slots_used", "slots_resv"))
        resources[slots_in(queue)] = Capacity(total, max(0, total - used - kept))
        cpus, free, reserved = cpus + total, free + max(0, total - used - kept), reserved + kept
        if state := _closed(fields.get("state_string", "")):
            closed[queue] = state
    used, features, shown = cpus - free, [], {}
    for name, level, source, text in host.resources:
        if name in LOAD_VALUES:
            shown[name] = text
        elif level == "h" and (amount := complexes.amount(name, text)) is not None:
            whole = amount if source == "f" else complexes.amount(name, capacities.get(name, ""))
            resources[complexes.key(name)] = Capacity(None if whole is None else max(whole, amount), amount)
        elif level == "h" and (feature := complexes.feature(name, html.unescape(text))):
            features.append(feature)
    if slots := resources.pop("slots", None):
        free = min(free, max(0, int(slots.free or 0)))
        cpus = min(cpus, int(slots.total) if slots.total is not None else free + used)
    gpus = resources.pop("gpus", Capacity(0, 0) if complexes.counts_gpus else Capacity())
    memory, taken = (values.size(shown.get(key) or host.values.get(key)) for key in ("mem_total", "mem_used"))
    parsers = {"mem_total": values.size, "mem_used": values.size}
    unreadable.check("qhost", {"host": host.name} | host.values | shown, parsers, ("", "-"))
    letters = {fields.get("state_string", "") for fields in host.instances.values()}
    return Node(
        name=host.name,
        state=_state(host, closed, "reserved" if 0 < reserved >= cpus else occupancy(cpus, free)),
        native_state=",".join(sorted(filter(None, letters))),
        cpus=cpus,
        free_cpus=free,
        memory_bytes=memory,
        free_memory_bytes=None if memory is None or taken is None else max(0, memory - taken),
        gpus=None if gpus.total is None else int(gpus.total),
        free_gpus=None if gpus.free is None else max(0, int(gpus.free)),
        sockets=count(host.values.get("m_socket")),
        features=features,
        load=number(host.values.get("load_avg")),
        queues=list(host.instances),
        closed_queues=closed,
        jobs=len({job for jobs in host.jobs.values() for job in jobs}),
        resources=resources,
    )


def _state(host: Host, closed: Mapping[str, QueueState], in_service: NodeState) -> NodeState:
    letters = [fields.get("state_string", "") for fields in host.instances.values()]
    if any("u" in it for it in letters) or (not letters and host.values.get("load_avg", "-") == "-"):
        return "down"
    shut = all(closed.get(queue) in ("disabled", "stopped") for queue in host.instances)
    return "offline" if shut else in_service


def _add_host_resources(
    hosts: Sequence[Host], nodes: Sequence[Node], complexes: Complexes, settings: Settings
) -> None:
    having: defaultdict[str, list[str]] = defaultdict(list)
    for host in hosts:
        for name, level, _, _ in host.resources:
            if level == "h" and name not in LOAD_VALUES:
                having[name].append(host.name.lower())
    settings["on_hosts"] = {
        name: {"hosts": " ".join(names) if complexes.forced(name) else ""} for name, names in having.items()
    }
    # A host that does not set one of these is bound only by its queue, or by the cell.
    for name in having.keys() & {*LIMITS, *complexes.set_elsewhere}:
        if complexes.is_amount(name) and complexes.key(name) not in ("gpus", "slots"):
            for node in nodes:
                node.resources.setdefault(complexes.key(name), Capacity())


def _queue(name: str, hosts: Sequence[Host], settings: Settings) -> Queue:
    letters = Counter(host.instances[name].get("state_string", "") for host in hosts)
    states = [_closed(it) for it, _ in letters.most_common()]
    variants = qconf.variants(settings, name)
    limits = [values.seconds(it["h_rt"]) for it in variants]
    for it in variants:
        row = {"qname": name, "h_rt": it["h_rt"].upper()}
        unreadable.check("qconf", row, {"h_rt": values.seconds}, ("INFINITY", "NONE"))
    return Queue(
        name=name,
        state="open" if None in states else next(filter(None, states), "stopped"),
        native_state=",".join(sorted(filter(None, letters))),
        default=True,
        allowed=any(it["allowed"] for it in variants),
        nodes=len(hosts),
        max_walltime_seconds=None if None in limits else max(it or 0 for it in limits),
        running=len({job for host in hosts for job in host.jobs[name]}),
    )


def _count_pending(queues: Sequence[Queue], text: str) -> None:
    jobs, slots = Counter[tuple[str, ...]](), Counter[tuple[str, ...]]()
    for record in text.split("<job_list")[1:]:
        elements = _ELEMENT.findall(record)
        fields = dict(elements)
        unreadable.check("qstat", fields, {"slots": count, "tasks": index_ranges.parse})
        wanted = tuple(value.partition("@")[0] for key, value in elements if key == "hard_req_queue") or (
            "*",
        )
        tasks = sum(map(len, index_ranges.parse(fields.get("tasks", "1")) or [])) or 1
        jobs[wanted] += tasks
        if fields.get("state") in ("qw", "Rq"):
            slots[wanted] += tasks * (count(fields.get("slots")) or 1)
    for queue in queues:
        theirs = [wanted for wanted in jobs if any(fnmatchcase(queue.name, it) for it in wanted)]
        queue.pending, queue.pending_cpus = sum(jobs[it] for it in theirs), sum(slots[it] for it in theirs)
