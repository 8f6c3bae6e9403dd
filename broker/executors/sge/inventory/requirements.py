"""What a qsub command asks of each queue."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from msgspec import Struct
from msgspec.structs import replace

from broker.executors.inventory_reader import count
from broker.executors.sge import values
from broker.executors.sge.inventory import qconf as qconf
from broker.executors.sge.settings import GridEngineNames
from broker.messages import units
from broker.placement.inventory import Attributes, Inventory
from broker.placement.requirements import (
    CPUS,
    MEMORY,
    Chunk,
    Option,
    Preference,
    Requirements,
    amounts,
    number,
    slots_in,
    words,
)

_RANGE = re.compile(r"(\d{0,9})(-?)(\d{0,9})", re.ASCII)
_PHYSICAL = ("mem_free", "mem_total")


class Request(Struct, kw_only=True):
    resources: dict[str, str] = {}
    queues: list[str] = []
    options: dict[str, str] = {}
    slots: str = "1"
    # The node should have this much memory for each slot, although Grid Engine does not check that.
    physical: float = 0


class Layout(Struct, frozen=True):
    """How a job's slots lie on nodes."""

    environment: str
    pieces: int = 1
    slots: int = 1  # Each piece has this many.
    apart: bool = False
    max_nodes: int | None = None


def read(argv: Sequence[str], inventory: Inventory, names: GridEngineNames) -> Requirements:
    hard, soft = _requests(argv)
    cell = Cell(inventory, names)
    if barred := cell.refusal(hard, soft):
        return Requirements(barred=barred)
    if "-ar" in hard.options:
        return Requirements(unclear="it runs in an advance reservation, which the listing does not show")
    wanted = [
        (f"-l {name}={value}", replace(hard, resources=hard.resources | {name: value}))
        for name, value in soft.resources.items()
    ]
    if soft.queues:
        wanted.append((f"-q {','.join(soft.queues)}", replace(hard, queues=soft.queues)))
    if size := values.size(hard.resources.get(names.memory_resource)):
        wanted.append(("nodes that have as much memory as it may use", replace(hard, physical=size)))
    preferences = tuple(Preference(said, cell.options(request)) for said, request in wanted)
    return Requirements(options=cell.options(hard), preferences=preferences)


def _requests(argv: Sequence[str]) -> tuple[Request, Request]:
    hard, soft = Request(), Request()
    scope, rest = hard, iter(argv)
    for word in rest:
        if word in ("-hard", "-soft"):
            scope = hard if word == "-hard" else soft
        elif word == "-l":
            scope.resources |= values.requests(next(rest, ""))
        elif word == "-q":
            scope.queues += qconf.listed(next(rest, ""))
        elif word in ("-P", "-ar", "-ckpt", "-pe"):
            hard.options[word] = next(rest, "")
            if word == "-pe":
                hard.slots = next(rest, "1")
    return hard, soft


def _alternatives(expression: str) -> tuple[str, ...]:
    """Split `a|b` into its alternatives. An expression with `!` or `&` is left for Grid Engine to judge."""
    return ("*",) if any(sign in expression for sign in "!&()") else tuple(expression.split("|"))


def _any_match(name: str, expression: str) -> bool:
    return any(fnmatchcase(name.lower(), it.lower()) for it in _alternatives(expression))


class Cell:
    def __init__(self, inventory: Inventory, names: GridEngineNames) -> None:
        self._inventory, self._settings = inventory, inventory.settings
        self._complexes = qconf.Complexes(inventory.settings, names)

    def refusal(self, hard: Request, soft: Request) -> str | None:
        for name in (*hard.resources, *soft.resources):
            if (known := self._complexes.resolve(name)) is None:
                return f"there is no resource {name}"
            if self._complexes.all[known]["requestable"] == "NO":
                return f"jobs may not ask for the resource {name}"
        project = hard.options.get("-P")
        if project and self._settings["project"] and project not in self._settings["project"]:
            return f"there is no project {project}"
        if (wanted := hard.options.get("-pe")) and not self._layouts(hard):
            named = [it for it in self._settings["environment"].items() if fnmatchcase(it[0], wanted)]
            if not named:
                return f"there is no parallel environment {wanted}"
            name, fields = named[0]
            if not fields["allowed"]:
                return f"this login may not use the parallel environment {name}"
            rule = f" in steps of {step}" if (step := count(fields["allocation_rule"])) else ""
            return f"needs {hard.slots} slots; the parallel environment {name} has {fields['slots']}{rule}"
        return None

    def _layouts(self, request: Request) -> list[Layout]:
        if not (wanted := request.options.get("-pe")):
            return [Layout("")]
        # Of a range of slots, only the smallest number that will do is considered.
        bounds = [it for part in request.slots.split(",") if (it := _RANGE.fullmatch(part))]
        least = min((int(it[1] or 1) for it in bounds), default=1) or 1
        most = max((int(it[3] or 10**9) if it[2] else int(it[1] or 1) for it in bounds), default=10**9)
        found = []
        for name, fields in self._settings["environment"].items():
            step = count(fields["allocation_rule"])
            pieces = -(-least // (step or 1))
            fits = pieces * (step or 1) <= min(most, count(fields["slots"]) or 0)
            if fnmatchcase(name, wanted) and fields["allowed"] and fits:
                one_node = 1 if fields["allocation_rule"] == "$pe_slots" else None
                found.append(Layout(name, pieces, step or 1, apart=bool(step), max_nodes=one_node))
        return found

    def options(self, request: Request) -> tuple[Option, ...]:
        given = {self._complexes.resolve(name) or name: value for name, value in request.resources.items()}
        defaults = {
            name: fields["default"]
            for name, fields in self._complexes.all.items()
            if fields["consumable"] != "NO" and self._complexes.amount(name, fields["default"])
        }
        request = replace(request, resources=defaults | given)
        request.resources.pop("slots", None)
        found: list[Option] = []
        for layout in self._layouts(request):
            each = [self._option(request, layout, queue, hosts) for queue, hosts in self._queues(request)]
            found += each
            if len(able := [it for it in each if it.parts and not it.barred]) > 1 and layout.environment:
                found.append(_across(able))
        return tuple(found)

    def _queues(self, request: Request) -> Iterator[tuple[str, tuple[str, ...]]]:
        """Each queue asked for, with the hosts asked for in it, if any."""
        chosen: dict[str, list[str]] = {}
        for item in request.queues or [request.resources.get("qname", "*")]:
            pattern, _, where = item.partition("@")
            groups = [it for name, it in self._settings["group"].items() if fnmatchcase(name, where.lower())]
            hosts = [host for it in groups for host in it["hosts"].split()] if where[:1] == "@" else []
            for queue in [it for it in self._settings["queue"] if _any_match(it, pattern)] or [pattern]:
                chosen.setdefault(queue, []).extend(hosts or _alternatives(where or "*"))
        for queue, hosts in chosen.items():
            hosts = [*_alternatives(request.resources.get("hostname", "*"))] if "*" in hosts else hosts
            yield queue, () if "*" in hosts else tuple(hosts)

    def _option(self, request: Request, layout: Layout, queue: str, hosts: tuple[str, ...]) -> Option:
        if queue not in self._settings["queue"]:
            return Option(queue=queue)
        variants = qconf.variants(self._settings, queue)
        refusals = [self._refusal_in(variant, request, layout) for variant in variants]
        if all(refusals):
            return Option(queue=queue, barred=refusals[0])
        shut = [variant["hosts"] for variant, refusal in zip(variants, refusals, strict=True) if refusal]
        shut += [
            it["hosts"] for name, it in self._settings["on_hosts"].items() if name not in request.resources
        ]
        part = self._part(request, layout, queue, variants)
        return Option(
            queue=queue,
            parts=(replace(part, hosts=hosts, not_hosts=frozenset(" ".join(shut).split())),),
            walltime=values.seconds(request.resources.get("h_rt")),
            shared=amounts(self._shared(request, layout, queue)),
        )

    def _refusal_in(self, queue: Attributes, request: Request, layout: Layout) -> str | None:
        if not queue["allowed"]:
            return "this login may not use the queue"
        if layout.environment and layout.environment not in queue["pe_list"].split():
            return f"does not offer the parallel environment {layout.environment}"
        if not layout.environment and "-ckpt" not in request.options and "BATCH" not in queue["qtype"]:
            return "takes no serial batch jobs"
        if (checkpoint := request.options.get("-ckpt")) and checkpoint not in qconf.listed(
            queue["ckpt_list"]
        ):
            return f"does not offer the checkpoint environment {checkpoint}"
        # A job that names no project may be given the login's default.
        project, only = request.options.get("-P"), qconf.listed(queue["projects"])
        if project and ((only and project not in only) or project in qconf.listed(queue["xprojects"])):
            return f"is closed to the project {project}"
        own = qconf.assignments(queue["complex_values"])
        for name in own.keys() - request.resources.keys():
            if self._complexes.forced(name):
                return f"takes only jobs that ask for {name}"
        refusals = (
            self._unmet(name, asked, limits[name])
            for limits in (self._settings["global"][""], own, {name: queue[name] for name in qconf.LIMITS})
            for name, asked in request.resources.items()
            if name in limits
        )
        return next(filter(None, refusals), None)

    def _unmet(self, name: str, asked: str, offered: str) -> str | None:
        complexes = self._complexes
        if not complexes.is_amount(name):
            met = offered == "*" or _any_match(complexes.value(name, offered), complexes.value(name, asked))
            return (
                None if met or complexes.all[name]["relop"] != "==" else f"has {name}={offered}, not {asked}"
            )
        amount, most = complexes.amount(name, asked), complexes.amount(name, offered)
        if amount is None or most is None or amount <= most or complexes.all[name]["relop"] != "<=":
            return None
        if name in ("h_rt", "s_rt"):
            return "needs {}; the time limit is {}".format(
                *map(units.format_duration, (int(amount), int(most)))
            )
        key = complexes.key(name)
        return f"needs {words(key, amount)}; the limit is {number(key, most)}"

    def _part(self, request: Request, layout: Layout, queue: str, variants: Sequence[Attributes]) -> Chunk:
        complexes = self._complexes
        each: dict[str, float] = {CPUS: layout.slots, slots_in(queue): layout.slots}
        per_node: dict[str, float] = {}
        at_least = {MEMORY: request.physical * (layout.pieces if layout.max_nodes else 1) * layout.slots}
        features, exclusive = [], False
        in_queue = {name for it in variants for name in qconf.assignments(it["complex_values"])}
        elsewhere = {*qconf.LIMITS, *self._settings["global"][""], *in_queue}
        for name, text in request.resources.items():
            fields, amount = complexes.all[name], complexes.amount(name, text)
            on_hosts = name in self._settings["on_hosts"]
            if fields["relop"] == "EXCL":
                exclusive = complexes.value(name, text) == "true"
            elif name in _PHYSICAL:
                at_least[MEMORY] = max(at_least[MEMORY], amount or 0)
            elif name in qconf.LOAD_VALUES or name in ("hostname", "qname", "calendar"):
                continue
            elif not complexes.is_amount(name):
                if name not in elsewhere and fields["relop"] == "==":
                    features.append(
                        tuple(f"{name}={it}" for it in _alternatives(complexes.value(name, text)))
                    )
            elif amount is None or fields["relop"] != "<=" or (name in elsewhere and not on_hosts):
                continue
            elif fields["consumable"] == "NO":
                at_least[complexes.key(name)] = amount
            elif fields["consumable"] == "YES":
                each[complexes.key(name)] = amount * layout.slots
            elif fields["consumable"] == "HOST" or layout.max_nodes or layout.pieces == 1:
                per_node[complexes.key(name)] = amount
        return Chunk(
            count=layout.pieces,
            each=amounts(each),
            per_node=amounts(per_node),
            at_least=amounts(at_least),
            apart=layout.apart,
            max_nodes=layout.max_nodes,
            exclusive=exclusive,
            features=tuple(features),
        )

    def _shared(self, request: Request, layout: Layout, queue: str) -> dict[str, float]:
        slots = layout.pieces * layout.slots
        taken: dict[str, float] = {"slots": slots}
        for name, text in request.resources.items():
            if (kind := self._complexes.all[name]["consumable"]) != "NO":
                taken[name] = (self._complexes.amount(name, text) or 0) * (slots if kind == "YES" else 1)
        wanted = {self._complexes.key(name): amount for name, amount in taken.items()}
        job = {"queues": queue, "pes": layout.environment, "projects": request.options.get("-P", "")}
        settled = set()
        for rule, fields in self._settings["quota"].items():
            group = rule.partition("/")[0]
            if group in settled or not all(
                qconf.matches(fields[k], it) for k, it in job.items() if k in fields
            ):
                continue
            settled.add(group)
            # A rule that names hosts, or counts each project or parallel environment separately, is left for
            # Grid Engine to apply.
            if fields.get("hosts", "*") == "*" and "{" not in fields.get("pes", "") + fields.get(
                "projects", ""
            ):
                where = queue if "{" in fields.get("queues", "") else ""
                wanted |= {qconf.quota_name(rule, name, where): amount for name, amount in taken.items()}
        return {name: amount for name, amount in wanted.items() if name in self._inventory.shared}


def _across(options: Sequence[Option]) -> Option:
    """Merge the options of several queues, because a parallel job may have slots in all of them at once.

    Only the requirements that they have in common are kept.
    """
    parts = [option.parts[0] for option in options]
    queues = tuple(option.queue for option in options)
    part = replace(
        parts[0],
        each=tuple(need for need in parts[0].each if all(need in it.each for it in parts)),
        features=tuple(group for group in parts[0].features if all(group in it.features for it in parts)),
        slot_queues=queues,
        hosts=tuple(host for it in parts for host in it.hosts) if all(it.hosts for it in parts) else (),
        not_hosts=frozenset.intersection(*(it.not_hosts for it in parts)),
    )
    shared = tuple(need for need in options[0].shared if all(need in it.shared for it in options))
    apart = any(len(it.shared) > len(shared) for it in options)
    delayed = "it would span queues that have quotas of their own" if apart else None
    return replace(options[0], also=queues[1:], parts=(part,), shared=shared, delayed=delayed)
