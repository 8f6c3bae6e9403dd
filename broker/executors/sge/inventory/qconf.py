"""What qconf tells: resources, queues, parallel environments, access lists and quotas."""

import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from broker.executors import unreadable
from broker.executors.inventory_reader import count, number
from broker.executors.sge import values
from broker.executors.sge.settings import GridEngineNames
from broker.jobs.caps import SubmitLimits
from broker.messages.inventory import Capacity
from broker.placement.inventory import Attributes, Inventory
from broker.placement.requirements import GPUS

Settings = dict[str, dict[str, Attributes]]

_QCONF = "SGE_SINGLE_LINE=1 qconf"
# qconf fails when a list is empty, so that is ignored. A description that fails would be read as a missing
# object, so it makes the whole query fail.
_EACH = "(for n in $(qconf {} 2>/dev/null); do {} || exit; done)"
NEEDED = {
    "complexes": "qconf -sc",
    "queues": f"{_QCONF} -sq '*'",
    "environments": _EACH.format("-spl", f'{_QCONF} -sp "$n"'),
    "groups": _EACH.format("-shgrpl", 'printf "%s " "$n"; qconf -shgrp_resolved "$n" | xargs'),
    "lists": f'n=$(qconf -sul 2>/dev/null | paste -sd, -); [ -z "$n" ] || {_QCONF} -su "$n"',
    "cell": f"{_QCONF} -se global",
    "login": 'echo "$me"; id -Gn || :',
}
_CAPS = "qconf -sconf | grep -E '^max_(u_jobs|jobs|aj_tasks) '"
OPTIONAL = {"quotas": f"{_QCONF} -srqs", "projects": "qconf -sprjl", "caps": _CAPS}

LIMITS = tuple(
    f"{kind}_{name}"
    for kind in "hs"
    for name in ("rt", "cpu", "fsize", "data", "stack", "core", "rss", "vmem")
)
# Every execd reports these values. They change too often or say too little to be kept for each node.
LOAD_VALUES = frozenset(
    [f"{np}load_{span}" for np in ("", "np_") for span in ("avg", "short", "medium", "long")]
    + [f"{what}_{state}" for what in ("mem", "swap", "virtual") for state in ("free", "used", "total")]
    + ["cpu", "num_proc", "m_topology", "m_topology_inuse", "m_socket", "m_core", "m_thread"]
)
_BY_HOST = (
    "qtype",
    "pe_list",
    "ckpt_list",
    "user_lists",
    "xuser_lists",
    "projects",
    "xprojects",
    "complex_values",
)
_OVERRIDE = re.compile(r",\s*\[([^=\]]+)=([^\]]*)\]")
_USAGE = re.compile(r"<qquota_rule name='([^']*)'>(.*?)</qquota_rule>", re.DOTALL)


def objects(text: str, key: str) -> dict[str, Attributes]:
    """qconf's descriptions, each of which starts with the attribute `key`."""
    found: list[Attributes] = []
    for line in re.sub(r"\s*\\\n\s*", " ", text).splitlines():
        name, _, value = line.partition(" ")
        if name == key:
            found.append({})
        if found and name:
            found[-1][name] = value.strip()
    return {fields[key]: fields for fields in found}


def limits(inventory: Inventory | None) -> SubmitLimits:
    """Grid Engine's caps hold for the whole cluster, and 0 means that there is none."""
    caps = inventory.setting("caps") if inventory else {}
    jobs = min(filter(None, (count(caps.get(name)) for name in ("max_u_jobs", "max_jobs"))), default=None)
    return SubmitLimits(jobs=jobs, array_size=count(caps.get("max_aj_tasks")) or None)


def listed(text: str) -> list[str]:
    return [item for item in re.split(r"[,\s]+", text) if item and item.upper() != "NONE"]


def assignments(text: str) -> dict[str, str]:
    return {name: value for name, _, value in (item.partition("=") for item in listed(text))}


def variants(settings: Settings, queue: str) -> list[Attributes]:
    """A queue's attributes, once for each set of hosts on which they differ."""
    return [settings["variant"][name] for name in settings["queue"][queue]]


def matches(filter_: str, name: str) -> bool:
    """Whether a quota rule's filter matches a name. `!*` matches only an empty one, as for no project."""
    items = listed(filter_.strip("{}"))
    hits = [item for item in items if name and fnmatchcase(name, item.lstrip("!"))]
    return not any(it[0] == "!" for it in hits) and (bool(hits) or all(it[0] == "!" for it in items))


class Complexes:
    """The cell's resource definitions."""

    def __init__(self, settings: Settings, names: GridEngineNames) -> None:
        self.all = settings["complex"]
        self._short = {fields["shortcut"]: name for name, fields in self.all.items()}
        self._gpu = names.gpu_resource and self.resolve(names.gpu_resource)
        in_queues = (assignments(it["complex_values"]) for it in settings["variant"].values())
        self.set_elsewhere = {name for it in (settings["global"][""], *in_queues) for name in it}
        self.counts_gpus = bool(self._gpu) and self._gpu not in self.set_elsewhere

    def resolve(self, name: str) -> str | None:
        return name if name in self.all else self._short.get(name)

    def _field(self, name: str, field: str) -> str:
        return self.all.get(name, {}).get(field, "")

    def forced(self, name: str) -> bool:
        return self._field(name, "requestable") == "FORCED"

    def is_amount(self, name: str) -> bool:
        return self._field(name, "type") in ("INT", "DOUBLE", "MEMORY", "TIME", "RSMAP")

    def key(self, name: str) -> str:
        """The name under which the resource is listed among a node's resources."""
        return (
            GPUS if name == self._gpu else f"{name}_bytes" if self._field(name, "type") == "MEMORY" else name
        )

    def amount(self, name: str, text: str) -> float | None:
        if not self.is_amount(name):
            return None
        if text.startswith("-"):  # More is taken than there is.
            return 0
        if self._field(name, "type") == "TIME":
            return values.seconds(text)
        text = text.partition("(")[0]  # A resource map lists its members in brackets.
        return values.size(text) if number(text) is None else number(text)

    def value(self, name: str, text: str) -> str:
        if self._field(name, "type") != "BOOL":
            return text
        return "true" if text.lower() == "true" or number(text) else "false"

    def feature(self, name: str, text: str) -> str | None:
        if self.is_amount(name) or self._field(name, "relop") == "EXCL":
            return None
        return f"{name}={self.value(name, text)}"


def read(
    answers: Mapping[str, str], hosts: Mapping[str, Sequence[str]]
) -> tuple[Settings, dict[str, Capacity]]:
    """`hosts` are those of each queue."""
    user, *groups = answers["login"].split()
    own = {user, *(f"@{group}" for group in groups)}
    lists = objects(answers["lists"], "name")
    member = {name for name, fields in lists.items() if own & set(listed(fields.get("entries", "")))}
    # Whether a secondary group counts depends on the version, so it lets the login in but never shuts it out.
    sure = {user, *(f"@{group}" for group in groups[:1])}
    named = {name for name, fields in lists.items() if sure & set(listed(fields.get("entries", "")))}

    def allowed(fields: Attributes) -> str:
        only, never = (listed(fields.get(key, "")) for key in ("user_lists", "xuser_lists"))
        return "yes" if named.isdisjoint(never) and not (only and member.isdisjoint(only)) else ""

    columns = ("shortcut", "type", "relop", "requestable", "consumable", "default")
    rows = [line.split() for line in answers["complexes"].splitlines() if not line.startswith("#")]
    for row in rows:
        if 0 < len(row) <= len(columns):
            unreadable.report("qconf -sc", " ".join(row))
    resolved = (line.lower().split() for line in answers["groups"].splitlines())
    settings: Settings = {
        "complex": {row[0]: dict(zip(columns, row[1:], strict=False)) for row in rows if len(row) > 6},
        "group": {row[0]: {"hosts": " ".join(row[1:])} for row in resolved if row},
        "caps": {"": dict(re.findall(r"^(\w+) +(\d+)", answers.get("caps", ""), re.MULTILINE))},
        "global": {"": assignments(objects(answers["cell"], "hostname")["global"].get("complex_values", ""))},
        "environment": {
            name: {"allowed": allowed(it), "slots": it["slots"], "allocation_rule": it["allocation_rule"]}
            for name, it in objects(answers["environments"], "pe_name").items()
        },
        "project": {name: {} for name in answers.get("projects", "").split()},
        "queue": {},
        "variant": {},
    }
    for queue, fields in objects(answers["queues"], "qname").items():
        settings["queue"][queue] = {}
        for n, variant in enumerate(_variants(fields, hosts.get(queue, ()), settings["group"])):
            settings["queue"][queue][f"{queue} {n}"] = ""
            settings["variant"][f"{queue} {n}"] = variant | {"allowed": allowed(variant)}
    settings["quota"] = dict(_quota_rules(answers.get("quotas", ""), user, member))
    return settings, _quotas_left(settings, answers.get("usage", ""))


def _variants(fields: Attributes, hosts: Sequence[str], groups: Mapping[str, Attributes]) -> list[Attributes]:
    usual = {key: _OVERRIDE.sub("", fields.get(key, "NONE")) for key in (*_BY_HOST, *LIMITS)}
    changes: dict[str, dict[str, str]] = {host.lower(): {} for host in hosts}
    for key in usual:
        # A host's own value wins over its group's.
        for where, value in sorted(_OVERRIDE.findall(fields.get(key, "")), key=lambda it: it[0][0] != "@"):
            for host in groups.get(where.lower(), {"hosts": where.lower()})["hosts"].split():
                if host in changes:
                    changes[host][key] = value
    alike: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for host, changed in changes.items():
        alike.setdefault(tuple(changed.items()), []).append(host)
    found = []
    for differences, names in (alike or {(): []}).items():
        variant = usual | dict(differences) | {"hosts": " ".join(names) if len(alike) > 1 else ""}
        found.append(variant | {"pe_list": " ".join(listed(variant["pe_list"]))})
    return found


def _quota_rules(text: str, user: str, member: set[str]) -> Iterator[tuple[str, Attributes]]:
    """The rules that cover the login, in order. In each set the first that matches a job counts."""
    for block in re.split(r"^\{", re.sub(r"\s*\\\n\s*", " ", text), flags=re.MULTILINE):
        name = re.search(r"^\s*name\s+(\S+)", block, re.MULTILINE)
        if not name or not re.search(r"^\s*enabled\s+true", block, re.MULTILINE | re.IGNORECASE):
            continue
        for n, rule in enumerate(re.findall(r"^\s*limit\s+(.*)", block, re.MULTILINE), start=1):
            words = re.sub(r",\s+", ",", rule).split()
            fields = dict(zip(words[::2], words[1::2], strict=False))
            users = re.sub(
                r"@([^,{}]+)", lambda it: user if it[1] in member else "@", fields.pop("users", "*")
            )
            if matches(users, user):
                yield f"{name[1]}/{fields.pop('name', n)}", fields


def quota_name(rule: str, resource: str, queue: str = "") -> str:
    return f"{resource} under the quota {rule}" + (f" in {queue}" if queue else "")


def _quotas_left(settings: Settings, usage: str) -> dict[str, Capacity]:
    complexes, used = Complexes(settings, GridEngineNames()), {}
    for rule, body in _USAGE.findall(usage):
        each = "{" in settings["quota"].get(rule, {}).get("queues", "") and re.search("<queues>([^<]*)", body)
        for resource, value in re.findall(r"<limit resource='([^']*)'[^>]* value='([^']*)'", body):
            used[quota_name(rule, resource, each[1] if each else "")] = complexes.amount(resource, value) or 0
    left = {}
    for rule, fields in settings["quota"].items():
        for resource, limit in assignments(fields.get("to", "")).items():
            if (most := complexes.amount(resource, limit)) is not None:
                for queue in settings["queue"] if "{" in fields.get("queues", "") else [""]:
                    name = quota_name(rule, resource, queue)
                    left[name] = Capacity(free=most - used.get(name, 0))
    return left
