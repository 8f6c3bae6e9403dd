"""Listing an OpenPBS cluster, and what a qsub command asks of it."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from broker.executors import unreadable
from broker.executors.interface import RunCommand
from broker.executors.inventory_reader import InventoryReader, ask, count, number
from broker.executors.launch_plan import LaunchPlan
from broker.executors.pbs import select
from broker.executors.pbs_family import attributes
from broker.executors.pbs_family import queues as family
from broker.executors.pbs_family.queues import limits
from broker.jobs.caps import SubmitLimits
from broker.messages.inventory import Capacity, Node
from broker.placement.inventory import Attributes, Inventory, occupancy
from broker.placement.requirements import CPUS, GPUS, MEMORY, Chunk, Requirements, amounts

# With no nodes at all, as in a cloud at rest, pbsnodes fails.
_NODES = (
    'n=$(pbsnodes -av 2>&1) || case $n in *"no node list"*) n=;; *) echo "$n" >&2; exit 1;; esac; '
    'printf %s "$n"'
)
_AVAILABLE, _ASSIGNED = "resources_available.", "resources_assigned."
_OWN = {"ncpus": CPUS, "mem": MEMORY, "ngpus": GPUS}
_SIZE = re.compile(r"\d+[kmgtp]?[bw]", re.IGNORECASE)
_JOB = re.compile(r"([^\s,/]+)/\d")
# An amount, or with `@` the vnode that lends it.
_AMOUNT = re.compile(r"\d+[kmgtp]?[bw]?|@.+", re.IGNORECASE)
_PARSERS = {prefix + name: _AMOUNT.fullmatch for prefix in (_AVAILABLE, _ASSIGNED) for name in _OWN}


class PbsInventoryReader(InventoryReader):
    _view: str | None = None

    async def listing(self, run: RunCommand, thorough: bool) -> Inventory:
        answers = await ask(run, family.QUEUES)
        self._view = family.node_view(answers)
        answers |= await ask(run, {"nodes": _NODES})
        return await asyncio.to_thread(read, answers)

    def shared_as(self, line: str) -> str | None:
        return self._view if _NODES in line else None

    def limits(self, plan: LaunchPlan, inventory: Inventory | None) -> SubmitLimits:
        return limits(plan, inventory)

    def requirements(self, plan: LaunchPlan, inventory: Inventory) -> Requirements:
        reported = inventory.setting("reported")
        return family.requirements(plan.submission.argv, inventory, partial(_parts, reported))


def read(answers: Mapping[str, str]) -> Inventory:
    # A chunk may span the vnodes of a host, so they count as one node.
    hosts: defaultdict[str, list[Attributes]] = defaultdict(list)
    for name, fields in family.records(answers["nodes"]).items():
        hosts[fields.get(f"{_AVAILABLE}host", name)].append(fields)
    nodes = [_node(name, vnodes) for name, vnodes in hosts.items()]
    tied = {name: {it.get("queue") for it in vnodes} for name, vnodes in hosts.items()}
    owners = {queue for queues in tied.values() for queue in queues}

    def serves(node: Node, queue: str, fields: Attributes) -> bool:
        # Many sites tie queues to nodes by a resource that the queue adds to every chunk.
        label = fields.get("default_chunk.Qlist")
        return (queue if queue in owners else None) in tied[node.name] and (
            not label or f"Qlist={label}" in node.features
        )

    found = family.inventory(answers, nodes, serves)
    names = {it.partition("=")[0] for node in nodes for it in (*node.features, *node.resources)}
    found.settings["reported"] = {"": dict.fromkeys(sorted(map(str.lower, names)), "")}
    return found


def _amount(name: str, text: str) -> tuple[str, float] | None:
    if name == "mem" or _SIZE.fullmatch(text):
        return _OWN.get(name, f"{name.lower()}_bytes"), attributes.size(text) or 0
    amount = number(text)
    return None if amount is None else (_OWN.get(name, name.lower()), amount)


def _node(name: str, vnodes: Sequence[Attributes]) -> Node:
    totals: defaultdict[str, float] = defaultdict(float)
    used: defaultdict[str, float] = defaultdict(float)
    features: dict[str, None] = {}
    for fields in vnodes:
        unreadable.check("pbsnodes", {"host": name} | fields, _PARSERS, ("", "<various>"))
        for key, text in fields.items():
            resource = key.removeprefix(_AVAILABLE)
            if resource == key or resource in ("host", "vnode") or text.startswith("@"):
                continue  # A value with `@` points to another vnode's resource, which is counted there.
            if has := _amount(resource, text):
                totals[has[0]] += has[1]
                used[has[0]] += (_amount(resource, fields.get(_ASSIGNED + resource, "")) or ("", 0))[1]
            else:
                features |= {f"{resource}={item}": None for item in text.split(",")}
    have = {key: Capacity(total, max(0, total - used[key])) for key, total in totals.items()}
    native = ",".join(dict.fromkeys(flag for it in vnodes for flag in it.get("state", "").split(",")))
    silent = MEMORY not in have and "state-unknown" in native
    (cpus, free), memory, gpus, mics = (
        (int(it.total or 0), int(it.free or 0)) if (it := have.pop(key, None)) else absent
        for key, absent in (
            (CPUS, (None, None)),
            (MEMORY, (None, None)),
            (GPUS, (None, None) if silent else (0, 0)),
            ("nmics", (None, None)),
        )
    )
    # A host's natural vnode often has nothing of its own, and stays `free` whatever the others do.
    working = [it for it in vnodes if count(it.get(f"{_AVAILABLE}ncpus"))] or vnodes
    states = [family.node_state(it.get("state", ""), occupancy(cpus, free)) for it in working]
    models = (
        it.partition("=")[2] for it in features if re.match(r"(?i)(gpu_?|accelerator_)(model|type)=", it)
    )
    return Node(
        name=name,
        state=next((it for it in states if it in ("free", "partly_used")), states[0]),
        native_state=native,
        note=next((it["comment"] for it in vnodes if "comment" in it), None),
        cpus=cpus,
        free_cpus=free,
        memory_bytes=memory[0],
        free_memory_bytes=memory[1],
        gpus=gpus[0],
        free_gpus=gpus[1],
        gpu_model=",".join(models) or None,
        mics=mics[0],
        numa_boards=len(working) if len(working) > 1 else None,
        features=list(features),
        queues=[],
        jobs=len({job for it in vnodes for job in _JOB.findall(it.get("jobs", ""))}),
        resources=have,
    )


def _parts(reported: Attributes, asked: Attributes, settings: Attributes) -> Iterator[Chunk]:
    place = (asked.get("place") or settings.get("resources_default.place", "")).split(":")
    prefix = "default_chunk."
    defaults = {key[len(prefix) :].lower(): it for key, it in settings.items() if key.startswith(prefix)}
    for copies, chunk in select.chunks_of(asked):
        each: dict[str, float] = {}
        features = []
        for name, text in ({"ncpus": "1"} | defaults | chunk).items():
            # The scheduler heeds only some resources, so one that no node has proves nothing.
            if (amount := _amount(name, text)) and (name in _OWN or amount[0] in reported):
                each[amount[0]] = amount[1]
            elif name in reported and not amount and text.lower() not in ("false", "f", "n"):
                spellings = [text.strip("'\""), *(["True"] if text.lower() in ("t", "y") else [])]
                features.append(tuple(f"{name}={it}" for it in spellings))
        if copies:
            yield Chunk(
                count=copies,
                each=amounts(each),
                apart="scatter" in place or ("nodes" in asked and "place" not in asked),
                max_nodes=1 if "pack" in place else None,
                exclusive="excl" in place or "exclhost" in place,
                features=tuple(features),
                hosts=(chunk["host"],) if "host" in chunk else (),
            )
