"""Reading queues and the server, which OpenPBS and Torque describe alike, and following routing queues."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import pairwise

from msgspec.structs import replace

from broker.executors import unreadable
from broker.executors.interface import SchedulerError
from broker.executors.inventory_reader import count, option_values
from broker.executors.launch_plan import LaunchPlan
from broker.executors.pbs_family import attributes
from broker.jobs.caps import SubmitLimits
from broker.messages import units
from broker.messages.inventory import Capacity, Node, NodeState, Queue
from broker.placement.feasibility import over_limit
from broker.placement.inventory import Attributes, Inventory
from broker.placement.requirements import CPUS, MEMORY, Chunk, Option, Requirements, amounts, number, words

QUEUES = {"server": "qstat -B -f", "queues": "qstat -Q -f", "login": 'echo "$me"; id -Gn || :'}

_ATTRIBUTE = re.compile(r"^ +(\S+) = (.*)$", re.MULTILINE)
_KEPT = ("resources_max.", "resources_min.", "resources_default.", "default_chunk.", "from_route_only")
_MAX_HOPS = 8


def records(text: str) -> dict[str, Attributes]:
    """Records that each start with an unindented line. An attribute that is repeated becomes a list."""
    found: dict[str, Attributes] = {}
    for record in re.split(r"\n\n(?=\S)", text.replace("\n\t", "").strip()):
        head, _, body = record.partition("\n")
        pairs = _ATTRIBUTE.findall(body)
        fields = dict(pairs)
        if len(fields) < len(pairs):
            fields = {name: ",".join(value for key, value in pairs if key == name) for name in fields}
        if fields:
            found[re.sub(r"^(?:Queue|Server): ", "", head.strip())] = fields
        elif body.strip():
            unreadable.report("qstat or pbsnodes", record)
    return found


def node_view(answers: Mapping[str, str]) -> str | None:
    """Return the key for `InventoryReader.shared_as`, which is the server's name.

    It is None for root, a manager or an operator, who may see attributes of nodes that other logins do not.
    """
    user = answers["login"].partition("\n")[0].strip()
    servers = records(answers["server"])
    privileged = {
        entry.strip().partition("@")[0]
        for server in servers.values()
        for role in ("managers", "operators")
        for entry in server.get(role, "").split(",")
    }
    return None if not user or privileged & {user, "*"} or user == "root" else " ".join(servers)


def node_state(native: str, in_service: NodeState) -> NodeState:
    flags = set(native.lower().split(","))
    if flags & {"down", "unresolvable"}:
        return "down"
    if flags & {"offline", "maintenance", "provisioning", "wait-provisioning"}:
        return "offline"
    if flags & {"reserve", "resv-exclusive"}:
        return "reserved"
    if flags & {"job-busy", "job-exclusive", "job-sharing", "busy"}:
        return "full"
    if flags & {"free", "sleep", "time-shared"}:
        return in_service
    if not flags & {"state-unknown", "unknown", "stale", "initializing", "<various>", "mom-list-not-sent"}:
        unreadable.report("pbsnodes", f"state = {native}")
    return "unknown"


def inventory(
    answers: Mapping[str, str], nodes: list[Node], serves: Callable[[Node, str, Attributes], bool]
) -> Inventory:
    """`serves` tells whether a node takes the jobs of a queue, given by name and attributes."""
    server = next(iter(records(answers["server"]).values()), None)
    if server is None:
        raise SchedulerError("qstat did not describe the server")
    login, described = answers["login"].split(), records(answers["queues"])
    queues, shared = [], {}
    for name, fields in described.items():
        queue = _queue(name, fields, server, login)
        if not queue.routes_to:
            members = [node for node in nodes if serves(node, name, fields)]
            queue.nodes = len(members)
            for node in members:
                node.queues.append(name)
        overall = re.search(r"\[o:PBS_ALL=(\d+)\]", fields.get("max_run", ""))
        if most := count(overall[1] if overall else fields.get("max_running")):
            shared[_running_in(name)] = Capacity(free=most - (queue.running or 0))
        shared |= _pools(fields, f"queue {name}")
        queues.append(queue)
    shared |= _pools(server, "the server")
    settings = {
        "queue": {name: _kept(fields) for name, fields in described.items()},
        "caps": {name: _caps(fields) for name, fields in {**described, "": server}.items()},
        "server": {"": _kept(server) | {"nodect": server.get("resources_available.nodect", "")}},
    }
    return Inventory(nodes=nodes, queues=queues, shared=shared, settings=settings)


def _caps(fields: Attributes) -> Attributes:
    """The caps of a queue or of the server, as OpenPBS and Torque each name them."""
    per_user = re.search(r"\[u:PBS_GENERIC=(\d+)\]", fields.get("max_queued", ""))
    # A cap that names a user replaces the generic one. It is not read here, so it is learnt from the
    # scheduler's refusals.
    generic = per_user[1] if per_user and fields["max_queued"].count("[u:") == 1 else None
    caps = {
        "jobs": generic or fields.get("max_user_queuable"),
        "array": fields.get("max_array_size") or fields.get("max_job_array_size"),
        "default_queue": fields.get("default_queue"),
    }
    return {name: value for name, value in caps.items() if value}


def limits(plan: LaunchPlan, listing: Inventory | None) -> SubmitLimits:
    names = option_values(plan, "-q", "-A", "-P")
    if listing is None:
        return SubmitLimits(scope="/".join(names))
    server = listing.setting("caps")
    queue = names[0] or server.get("default_queue", "")
    holders = {f"queue {queue}": listing.setting("caps", queue), "the server": server}
    jobs = {name: most for name, caps in holders.items() if (most := count(caps.get("jobs")))}
    holder = min(jobs, key=jobs.__getitem__, default=None)
    size = min(filter(None, (count(caps.get("array")) for caps in holders.values())), default=None)
    return SubmitLimits(scope="/".join(names), holder=holder, jobs=jobs.get(holder or ""), array_size=size)


def _kept(fields: Attributes) -> Attributes:
    return {name: value for name, value in fields.items() if name.startswith(_KEPT)}


def _pools(fields: Attributes, holder: str) -> dict[str, Capacity]:
    """Site resources, such as licences, that a queue or the server counts over all its jobs."""
    found = {}
    for key, text in fields.items():
        name = key.removeprefix("resources_available.")
        if name != key and name != "nodect" and (total := count(text)) is not None:
            taken = count(fields.get(f"resources_assigned.{name}")) or 0
            found[f"{name.lower()} on {holder}"] = Capacity(total, total - taken)
    return found


def _running_in(queue: str) -> str:
    return f"jobs under the quota of {queue}"


def _queue(name: str, fields: Attributes, server: Attributes, login: Sequence[str]) -> Queue:
    def limit(resource: str) -> str | None:
        return fields.get(f"resources_max.{resource}") or server.get(f"resources_max.{resource}")

    parsers: dict[str, Callable[[str], object]] = {
        "resources_max.walltime": attributes.seconds,
        **dict.fromkeys(("resources_max.nodect", "resources_max.ncpus"), count),
        **dict.fromkeys(("enabled", "started"), {"True": True, "False": False}.get),
    }
    unreadable.check("qstat -Q", {"queue": name} | fields, parsers)
    jobs = {state: int(n) for state, n in re.findall(r"(\w+):(\d+)", fields.get("state_count", ""))}
    enabled, started = (fields.get(key) == "True" for key in ("enabled", "started"))
    return Queue(
        name=name,
        state="disabled" if not enabled else "open" if started else "stopped",
        native_state=f"{'enabled' if enabled else 'disabled'},{'started' if started else 'stopped'}",
        default=server.get("default_queue") == name,
        allowed=_allowed(fields, login) and _allowed(server, login),
        routes_to=[it for it in fields.get("route_destinations", "").split(",") if it],
        max_walltime_seconds=attributes.seconds(limit("walltime")),
        min_nodes=count(fields.get("resources_min.nodect")),
        max_nodes=count(limit("nodect")),
        max_cpus=count(limit("ncpus") or limit("procct")),
        max_memory_bytes=attributes.size(limit("mem")),
        max_gpus=count(limit("ngpus")),
        pending=sum(jobs.get(state, 0) for state in ("Queued", "Held", "Waiting")),
        running=jobs.get("Running", 0),
    )


def _allowed(fields: Attributes, login: Sequence[str]) -> bool:
    def admits(kind: str, names: Sequence[str]) -> bool:
        for entry in fields.get(f"acl_{kind}s", "").split(","):
            pattern, _, host = entry.lstrip("+-").partition("@")
            if entry == "+" or any(fnmatchcase(name, pattern) for name in names):
                # We do not know the name by which the server knows the login node.
                if not entry.startswith("-"):
                    return True
                if not host:
                    return False
        return False

    checks = [
        admits(kind, names)
        for kind, names in (("user", login[:1]), ("group", login[1:]))
        if fields.get(f"acl_{kind}_enable") == "True"
    ]
    return not checks or (any if fields.get("acl_logic_or") == "True" else all)(checks)


def requirements(
    argv: Sequence[str], listing: Inventory, parts: Callable[[Attributes, Attributes], Iterator[Chunk]]
) -> Requirements:
    """`parts` lays out a job's resource list, given the settings of its queue."""
    pairs = list(pairwise(argv))
    asked = {name: value for name, _, value in (it.partition("=") for flag, it in pairs if flag == "-l")}
    named = next((value for flag, value in pairs if flag == "-q"), None)
    queues = {queue.name: queue for queue in listing.queues}

    def option(name: str, routed: bool) -> Option:
        settings = listing.setting("server") | listing.setting("queue", name)
        walltime = asked.get("min_walltime") or asked.get("walltime")
        wanted = {
            f"{it} on {holder}": count(asked[it])
            for it in asked
            for holder in ("the server", f"queue {name}")
        }
        wanted[_running_in(name)] = 1
        found = Option(
            queue=name,
            parts=tuple(parts(asked, settings)),
            walltime=attributes.seconds(walltime or settings.get("resources_default.walltime")),
            shared=amounts({it: amount for it, amount in wanted.items() if it in listing.shared}),
        )
        if settings.get("from_route_only") == "True" and not routed:
            return replace(found, barred="takes jobs only from a routing queue")
        found = replace(found, most_nodes=sum(part.count for part in found.parts))
        return replace(found, barred=_under_minimum(found, settings, asked))

    def reach(name: str, hops: int) -> Iterator[Option]:
        """A routing queue gives a job to the first destination that takes it."""
        own, queue = option(name, hops > 0), queues.get(name)
        if not queue or not queue.routes_to or refuses(own) or queue.state != "open":
            yield own
            return
        for destination in queue.routes_to:
            if "@" in destination or hops == _MAX_HOPS:
                yield Option(queue=name, delayed=f"routes the job to {destination}, which is not listed")
                return
            found = list(reach(destination, hops + 1))
            yield from found
            if not refuses(found[-1]) and queues[found[-1].queue].state != "disabled":
                return

    def refuses(it: Option) -> bool:
        queue = queues.get(it.queue)
        return bool(it.barred or not queue or not queue.allowed or over_limit(it, queue))

    own = [named] if named else [name for name, queue in queues.items() if queue.default]
    options = [it for name in own for it in reach(name, 0)]
    if not named:
        reached = {it.queue for it in options}
        # A reservation is a queue too, and no place for a job that did not ask for it.
        others = (
            name for name, it in queues.items() if not it.routes_to and not re.fullmatch(r"[RSM]\d+", name)
        )
        options += [replace(option(name, False), detour=True) for name in others if name not in reached]
    elif re.fullmatch(r"[RSM]\d+", named):
        options = [replace(it, reserved=True) for it in options]
    return Requirements(options=tuple(options))


def _under_minimum(option: Option, settings: Attributes, asked: Attributes) -> str | None:
    least = attributes.seconds(settings.get("resources_min.walltime"))
    if least and option.walltime and option.walltime < least and "min_walltime" not in asked:
        return "asks for {}; a job must have at least {}".format(
            *map(units.format_duration, (option.walltime, least))
        )
    for name, minimum in (
        (CPUS, count(settings.get("resources_min.ncpus") or settings.get("resources_min.procct"))),
        (MEMORY, attributes.size(settings.get("resources_min.mem"))),
    ):
        if minimum and 0 < option.total(name) < minimum:
            asks = words(name, option.total(name))
            return f"asks for {asks}; a job must have at least {number(name, minimum)}"
    return None
