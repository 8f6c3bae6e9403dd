"""Listing a Torque cluster, and what a qsub command asks of it."""

import asyncio
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from html import unescape

from broker.executors import unreadable
from broker.executors.interface import RunCommand, SchedulerError
from broker.executors.inventory_reader import InventoryReader, ask, count, number
from broker.executors.launch_plan import LaunchPlan
from broker.executors.pbs_family import attributes
from broker.executors.pbs_family import queues as family
from broker.executors.pbs_family.queues import limits
from broker.executors.torque import nodes as node_requests
from broker.jobs.caps import SubmitLimits
from broker.messages.inventory import Capacity, Node
from broker.placement.inventory import Attributes, Inventory, occupancy
from broker.placement.requirements import CPUS, GPUS, MEMORY, Chunk, Requirements, amounts

# With no nodes at all, pbsnodes fails.
_NODES = (
    'n=$(pbsnodes -x 2>&1) || case $n in *"o nodes"* | *"no node list"*) n="<Data></Data>";; '
    '*) echo "$n" >&2; exit 1;; esac; printf %s "$n"'
)
# Where the nodes do not report their GPUs, only the jobs tell which are taken.
_GPUS = (
    "qstat -f -1 -t | "
    "awk '/^    job_state = / { runs = $3 != \"C\" } runs && /^    exec_gpus = / { print $3 }'"
)
_LEAF = re.compile(r"<(\w+)>([^<]*)</")
_JOB = re.compile(r"(\d+(?:[-,]\d+)*)/([^,\s]+)")
_STATUS = re.compile(r"(?:^|,)(physmem|availmem|totmem|loadave)=([^,]*)")
_MICS = "mics"


class TorqueInventoryReader(InventoryReader):
    _view: str | None = None

    async def listing(self, run: RunCommand, thorough: bool) -> Inventory:
        answers = await ask(run, family.QUEUES)
        self._view = family.node_view(answers)
        answers |= await ask(run, {"nodes": _NODES})
        records = answers["nodes"].split("<Node>")
        if any("<gpus>" in it and "<jobs>" in it and "<gpu_status>" not in it for it in records):
            answers |= await ask(run, {}, {"gpus": _GPUS})
        return await asyncio.to_thread(read, answers)

    def shared_as(self, line: str) -> str | None:
        return self._view if _NODES in line else None

    def limits(self, plan: LaunchPlan, inventory: Inventory | None) -> SubmitLimits:
        return limits(plan, inventory)

    def requirements(self, plan: LaunchPlan, inventory: Inventory) -> Requirements:
        argv, properties = plan.submission.argv, inventory.setting("properties")
        return family.requirements(argv, inventory, partial(_parts, properties, "-n" in argv))


def read(answers: Mapping[str, str]) -> Inventory:
    if not answers["nodes"].rstrip().endswith(("</Data>", "<Data/>")):
        raise SchedulerError("pbsnodes gave no complete answer")
    if _LEAF.search(head := answers["nodes"].partition("<Node>")[0].replace("<Data></", "")):
        unreadable.report("pbsnodes", head)
        raise SchedulerError("pbsnodes lists nodes in a form that cannot be read")
    taken = Counter(name for name, _ in set(re.findall(r"([^\s+]+)-gpu/(\d+)", answers.get("gpus", ""))))
    nodes = [_node(dict(_LEAF.findall(record)), taken) for record in answers["nodes"].split("<Node>")[1:]]

    def serves(node: Node, queue: str, fields: Attributes) -> bool:
        needed = fields.get("resources_default.neednodes", "").split(":")
        return all(
            it in node.features or it == node.name for it in needed if it[:1].isalpha() and "=" not in it
        )

    found = family.inventory(answers, nodes, serves)
    found.settings["properties"] = {
        "": dict.fromkeys(sorted({it for node in nodes for it in node.features}), "")
    }
    return found


def _node(fields: Attributes, gpus_taken: Counter[str]) -> Node:
    name, cpus = fields.get("name"), count(fields.get("np"))
    unreadable.check("pbsnodes", fields, {"np": count, "gpus": count, "mics": count})
    if not name:
        # Without this node the listing could rule out a job that fits it.
        unreadable.report_fields("pbsnodes", fields, "name")
        raise SchedulerError("cannot read pbsnodes' record of a node")
    jobs = _JOB.findall(fields.get("jobs", ""))
    spans = (span.partition("-") for slots, _ in jobs for span in slots.split(","))
    used = sum(int(last or first) - int(first) + 1 for first, _, last in spans)
    free = None if cpus is None else max(0, cpus - used)
    status = dict(_STATUS.findall(fields.get("status", "")))
    memory, available, virtual = (attributes.size(status.get(it)) for it in ("physmem", "availmem", "totmem"))
    gpus, devices = count(fields.get("gpus")) or 0, unescape(fields.get("gpu_status", ""))
    states = re.findall(r"gpu_state=(\w+)", devices)
    mics = count(fields.get("mics")) or len(re.findall(r"mic\[\d+\]=", fields.get("mic_status", ""))) or None
    native = fields.get("state", "")
    asleep = fields.get("power_state", "Running") != "Running"
    return Node(
        name=name,
        state=family.node_state(f"{native},offline" if asleep else native, occupancy(cpus, free)),
        native_state=f"{native},{fields['power_state']}" if asleep else native,
        note=unescape(fields.get("note", "")) or None,
        cpus=cpus,
        free_cpus=free,
        memory_bytes=memory,
        # `availmem` and `totmem` take in swap.
        free_memory_bytes=max(0, memory - (virtual - available))
        if memory and available and virtual
        else None,
        gpus=gpus,
        free_gpus=states.count("Unallocated") if states else max(0, gpus - gpus_taken[name]),
        gpu_model=_distinct(devices, "gpu_product_name"),
        gpu_mode=_distinct(devices, "gpu_mode"),
        mics=mics,
        sockets=count(fields.get("total_sockets")),
        numa_boards=count(fields.get("num_node_boards") or fields.get("total_numa_nodes")),
        features=[it for it in unescape(fields.get("properties", "")).split(",") if it],
        load=number(status.get("loadave")),
        queues=[],
        jobs=len({job for _, job in jobs}),
        resources={_MICS: Capacity(mics)} if mics else {},
    )


def _distinct(devices: str, key: str) -> str | None:
    return ",".join(sorted(set(re.findall(rf"\b{key}=([^;,]+)", devices)))) or None


def _parts(
    properties: Attributes, exclusive: bool, asked: Attributes, settings: Attributes
) -> Iterator[Chunk]:
    if "nodes" not in asked and (loose := count(asked.get("procs"))):
        yield Chunk(count=loose, each=((CPUS, 1),), exclusive=exclusive)
        return
    usual = f"1:ppn={asked['ncpus']}" if "ncpus" in asked else settings.get("resources_default.nodes", "1")
    requests = node_requests.parse(asked.get("nodes") or usual)
    nodes = sum(request.count for request in requests)
    for request in requests:
        cpus = count(request.numbers.get("ppn")) or 1
        memory = (attributes.size(asked.get("mem")) or 0) / nodes or (
            attributes.size(asked.get("pmem")) or 0
        ) * cpus
        wanted = [word for word in request.words if word not in node_requests.GPU_WORDS]
        named = not request.head.isdigit()
        if named and request.head in properties:
            wanted, named = [request.head, *wanted], False
        counted = {GPUS: count(request.numbers.get("gpus")), _MICS: count(request.numbers.get("mics"))}
        yield Chunk(
            count=request.count,
            each=amounts({CPUS: cpus, MEMORY: memory, **counted}),
            # A site that sets `resources_available.nodect` lets `nodes` count processors.
            apart=not settings.get("nodect"),
            exclusive=exclusive,
            features=tuple((word,) for word in wanted),
            hosts=(request.head,) if named else (),
        )
