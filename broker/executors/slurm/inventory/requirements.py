"""What an sbatch command asks of each partition."""

import re
from collections.abc import Iterator, Mapping
from itertools import takewhile

from msgspec.structs import replace

from broker.executors.interface import SubmitCommand
from broker.executors.inventory_reader import count
from broker.executors.slurm import values
from broker.executors.slurm.inventory.access import Access
from broker.executors.slurm.inventory.notation import generic_resources, host_set, hosts
from broker.executors.slurm.sbatch import options
from broker.jobs.caps import SubmitLimits
from broker.placement.inventory import Attributes, Inventory
from broker.placement.requirements import (
    CPUS,
    GPUS,
    MEMORY,
    Chunk,
    Option,
    Preference,
    Requirements,
    amounts,
    number,
    words,
)

DISK = "tmp_disk_bytes"
_MIB = 1024**2
_SPARE_HOSTS = 1000
_POOL_COUNTS = {"cpus-per-task": "cpus", "gpus": "gpus", "gpus-per-node": "gpus", "nodes": "nodes"}
_POOL_COUNTS |= {"ntasks": "tasks", "ntasks-per-node": "tasks"}
_TIME = re.compile(r"(?:(\d{1,9})-)?(\d{1,9})(?::(\d{1,9}))?(?::(\d{1,9}))?", re.ASCII)
_SIZE = re.compile(r"(\d{1,15})([KMGTP]?)B?", re.ASCII)
_FEATURES = re.compile(r"[\w.=+-]+(?:[&,][\w.=+-]+)*|[\w.=+-]+(?:\|[\w.=+-]+)+")
_DEFAULT_MEMORY = {"DefMemPerCPU": "mem-per-cpu", "DefMemPerNode": "mem"}

Flags = Mapping[str, str]


def read(submission: SubmitCommand, inventory: Inventory) -> Requirements:
    flags = _flags(submission, inventory.setting("login"))
    reservation = inventory.setting("reservation", flags.get("reservation", ""))
    named = flags.get("partition") or values.text(reservation.get("PartitionName", ""))
    if barred := _barred(flags, inventory):
        return Requirements(barred=barred)
    # Writing out a list takes time for each name, so one far longer than the cluster is left to Slurm.
    most = 2 * len(inventory.nodes) + _SPARE_HOSTS
    if any(len(hosts(flags.get(flag, ""), most + 1)) > most for flag in ("nodelist", "exclude")):
        return Requirements(unclear="it names far more nodes than the cluster lists")
    own = (
        list(dict.fromkeys(named.split(",")))
        if named
        else [queue.name for queue in inventory.queues if queue.default]
    )
    others = (
        [] if named else [queue.name for queue in inventory.queues if queue.allowed and not queue.default]
    )

    def offers(flags: Flags) -> tuple[Option, ...]:
        listed = {queue.name for queue in inventory.queues}
        return tuple(
            _option(flags, name, inventory, name in others) if name in listed else Option(queue=name)
            for name in (*own, *others)
        )

    preferences = []
    if prefer := flags.get("prefer"):
        preferences.append(Preference(f"--prefer={prefer}", offers({**flags, "constraint": prefer})))
    return Requirements(options=offers(flags), preferences=tuple(preferences))


def limits(submission: SubmitCommand, inventory: Inventory | None) -> SubmitLimits:
    flags = _flags(submission, inventory.setting("login") if inventory else {})
    scope = "/".join(flags.get(name, "") for name in ("partition", "account", "qos"))
    if inventory is None:
        return SubmitLimits(scope=scope)
    default = next((queue.name for queue in inventory.queues if queue.default), "")
    partition = flags.get("partition", default).partition(",")[0]
    holder, jobs = Access(flags.get("account"), flags.get("qos"), partition, inventory).submit_cap()
    size = count(inventory.setting("config").get("MaxArraySize")) or None
    return SubmitLimits(scope=scope, holder=holder, jobs=jobs, array_size=size, max_index=size and size - 1)


def _flags(submission: SubmitCommand, login: Attributes) -> dict[str, str]:
    """The command line wins over the environment, and that over directives."""
    lines = (line.removeprefix("#SBATCH") for line in submission.header if line.startswith("#SBATCH"))
    # Of a heterogeneous job, only the first component is considered.
    first = takewhile(lambda line: line.strip() != "hetjob", lines)
    flags = dict(options.split([next(options.words(line), "")]) for line in first)
    flags |= {name: login[name] for name in ("partition", "account", "qos") if login.get(name)}
    return flags | dict(options.split([word]) for word in submission.argv[1:])


def _barred(flags: Flags, inventory: Inventory) -> str | None:
    known = inventory.setting("known")
    name = flags.get("reservation", "")
    if name and "," not in name and "reservations" in known and not inventory.setting("reservation", name):
        return f"there is no reservation {name}"
    for licence in _licences(flags):
        if "licences" in known and licence not in inventory.shared:
            return f"there are no {licence}"
    if "array" in flags and count(inventory.setting("config").get("MaxArraySize")) == 0:
        return "the cluster takes no arrays"
    return None


def _licences(flags: Flags) -> dict[str, float]:
    text = flags.get("licenses", "")
    items = (item.partition(":") for item in text.split(",") if item and "|" not in text)
    return {f"licences of {name}": count(amount) or 1 for name, _, amount in items}


def _option(flags: Flags, name: str, inventory: Inventory, detour: bool) -> Option:
    partition, config = inventory.setting("partition", name), inventory.setting("config")
    reservation = inventory.setting("reservation", flags.get("reservation", ""))
    parts = tuple(_parts({**_default_memory(flags, partition, config), **flags}, partition, config))
    if reservation.get("Nodes") and values.text(reservation["Nodes"]) and not parts[0].hosts:
        parts = tuple(replace(part, hosts=tuple(hosts(reservation["Nodes"]))) for part in parts)
    access = Access(flags.get("account"), flags.get("qos"), name, inventory)
    option = Option(
        queue=name,
        parts=parts,
        walltime=_seconds(flags.get("time-min") or flags.get("time", "")),
        most_nodes=parts[0].max_nodes,
        reserved="reservation" in flags,
        limited=access.bound_by_partition and "reservation" not in flags,
        delayed="its reservation has not begun" if reservation.get("State") == "INACTIVE" else None,
        detour=detour,
    )
    barred = access.refusal() or _over_node_limit(parts[0], partition, config) or access.over_limit(option)
    if partition.get("ReqResv") == "YES" and "reservation" not in flags:
        barred = "takes only jobs that have a reservation"
    return replace(option, barred=barred, shared=amounts(_licences(flags) | access.quotas(option)))


def _default_memory(flags: Flags, partition: Attributes, config: Attributes) -> dict[str, str]:
    # A site's plugin may put another default in its place.
    plugins = values.text(config.get("JobSubmitPlugins", "")) or values.text(
        config.get("CliFilterPlugins", "")
    )
    counted = "MEMORY" in config.get("SelectTypeParameters", "").upper()
    if plugins or not counted or any(name in flags for name in ("mem", "mem-per-cpu", "mem-per-gpu")):
        return {}
    for source in (partition, config):
        for setting, flag in _DEFAULT_MEMORY.items():
            if count(source.get(setting)):
                return {flag: source[setting]}
    return {}


def _parts(flags: Flags, partition: Attributes, config: Attributes) -> Iterator[Chunk]:
    low, dash, high = flags.get("nodes", "").partition("-")
    least = count(low)
    most = count(high) if dash else least
    tasks, each_node = count(flags.get("ntasks")), count(flags.get("ntasks-per-node"))
    named = [] if "/" in flags.get("nodelist", "") else hosts(flags.get("nodelist", ""))
    nodes = least or len(named) or 1
    if tasks and each_node:
        nodes = max(nodes, -(-tasks // each_node))
    tasks = tasks or nodes * (each_node or 1)
    # Slurm adds nodes to those named if the job needs more.
    only = named if (most or (nodes if each_node else tasks)) <= len(named) else []
    together = each_node if each_node and tasks == nodes * each_node else 1

    cpus = (count(flags.get("cpus-per-task")) or 1) * together
    per_task = {name: amount * together for name, amount in _gpus(flags.get("gpus-per-task")).items()}
    per_node = _named(generic_resources(flags.get("gres", ""))) | _gpus(flags.get("gpus-per-node"))
    each: dict[str, float] = {CPUS: cpus, MEMORY: cpus * _bytes(flags.get("mem-per-cpu")), **per_task}
    for needs in (each, per_node):
        needs[MEMORY] = needs.get(MEMORY, 0) + needs.get(GPUS, 0) * _bytes(flags.get("mem-per-gpu"))
    per_node[MEMORY] += _bytes(flags.get("mem"))
    if "overcommit" in flags:
        tasks, together, each = nodes, 1, {CPUS: 1}
    part = Chunk(
        count=tasks // together,
        each=amounts(each),
        per_node=amounts(per_node),
        at_least=amounts({CPUS: count(flags.get("mincpus")), DISK: _bytes(flags.get("tmp"))}),
        apart=tasks // together == nodes and (nodes > 1 or bool(least)),
        min_nodes=nodes,
        max_nodes=most or None,
        exclusive=flags.get("exclusive") == ""
        or partition.get("OverSubscribe") == "EXCLUSIVE"
        or partition.get("Exclusive") in ("NODE", "TOPO")  # This is how 26.05 says it.
        or partition.get("ExclusiveTopo") == "YES"
        or config.get("SelectType") == "select/linear",
        features=_features(flags.get("constraint", "")),
        hosts=tuple(only),
        not_hosts=host_set(flags.get("exclude", "")),
    )
    yield part
    if not (per_task or GPUS in per_node) and (in_all := _gpus(flags.get("gpus"))).get(GPUS):
        yield Chunk(
            count=int(in_all[GPUS]),
            each=tuple((name, 1) for name, amount in in_all.items() if amount == in_all[GPUS]),
            max_nodes=part.max_nodes,
            features=part.features,
            hosts=part.hosts,
            not_hosts=part.not_hosts,
        )


def _over_node_limit(part: Chunk, partition: Attributes, config: Attributes) -> str | None:
    memory = count(partition.get("MaxMemPerNode")) or count(config.get("MaxMemPerNode"))
    for name, most in ((CPUS, count(partition.get("MaxCPUsPerNode"))), (MEMORY, memory and memory * _MIB)):
        if most and (needed := part.on_one_node.get(name, 0)) > most:
            return f"needs {words(name, needed)} per node; the limit is {number(name, most)}"
    return None


def _named(resources: Mapping[str, int]) -> dict[str, float]:
    return {GPUS if name == "gpu" else name: amount for name, amount in resources.items()}


def _gpus(text: str | None) -> dict[str, float]:
    return _named(generic_resources(",".join(f"gpu:{item}" for item in text.split(",")))) if text else {}


def _features(constraint: str) -> tuple[tuple[str, ...], ...]:
    """Split a `--constraint` into groups of alternatives.

    One that has counts, brackets or mixed operators is left for Slurm to judge.
    """
    if not _FEATURES.fullmatch(constraint):
        return ()
    return tuple(tuple(group.split("|")) for group in re.split("[&,]", constraint))


def pool_amounts(option: list[str]) -> dict[str, int | None] | None:
    """See `Executor.pool_amounts`."""
    name, _, value = option[0].removeprefix("--").partition("=")
    if name == "gres" and re.fullmatch(r"gpu(:\d+)?", value):
        return {"gpus": values.number(value[4:] or "1")}
    if name in _POOL_COUNTS:
        return {_POOL_COUNTS[name]: values.number(value)}
    if name in ("mem", "mem-per-cpu"):
        return {"memory" if name == "mem" else "memory_per_cpu": _bytes(value)}
    if name == "time":
        return {"walltime": _seconds(value)}
    return {} if name in ("array", "no-requeue") or (name, value.upper()) == ("export", "ALL") else None


def _bytes(text: str | None) -> int:
    size = _SIZE.fullmatch((text or "").upper())
    return int(size[1]) << 10 * " KMGTP".index(size[2] or "M") if size else 0


def _seconds(text: str) -> int | None:
    match = _TIME.fullmatch(text)
    if not match:
        return None
    days, first, second, third = (int(part or 0) for part in match.groups())
    if match[1] or match[4]:
        return ((days * 24 + first) * 60 + second) * 60 + third or None
    return first * 60 + second or None
