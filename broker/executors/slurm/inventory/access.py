"""What a job's account and QOS allow in one partition."""

from broker.executors.inventory_reader import count
from broker.executors.slurm import values
from broker.executors.slurm.inventory.limits import quota_name
from broker.messages import units
from broker.placement.inventory import Attributes, Inventory
from broker.placement.requirements import CPUS, GPUS, MEMORY, Option, number, words

_RESOURCES = {"cpu": CPUS, "mem": MEMORY, "gres/gpu": GPUS, "node": "nodes"}


class Access:
    def __init__(self, account: str | None, qos: str | None, partition: str, inventory: Inventory) -> None:
        self._inventory, self._partition = inventory, inventory.setting("partition", partition)
        self._enforced = inventory.setting("config").get("AccountingStorageEnforce", "")
        self._members = inventory.settings.get("member", {})
        self._account = (account or inventory.setting("login").get("default_account", "")).lower()
        own = f"{self._account} {partition}"
        self._member = own if own in self._members else self._account
        self._qos = (qos or self._members.get(self._member, {}).get("default_qos", "")).lower()
        if not self._qos and (listed := self._members.get(self._member, {}).get("qos")):
            self._qos = "normal" if "," in listed else listed
        spec = [values.text(self._partition.get("QoS", "")) or "", self._qos]
        if "OverPartQOS" in inventory.setting("qos", self._qos).get("flags", ""):
            spec.reverse()
        self._in_force = [name for name in dict.fromkeys(spec) if name]

    @property
    def bound_by_partition(self) -> bool:
        """False if a QOS lifts the partition's limits, or may."""
        flags = (self._inventory.setting("qos", name).get("flags") for name in self._in_force)
        return "qos" not in self._enforced or all(it is not None and "Partition" not in it for it in flags)

    def _accounts(self) -> list[str]:
        """The job's account and those above it."""
        chain, name = [], self._account
        while name and name not in chain:
            chain.append(name)
            name = self._inventory.setting("account", name).get("parent", "")
        return chain

    def refusal(self) -> str | None:
        if "assoc" in self._enforced and self._account and self._members:
            if self._member not in self._members:
                return f"this login has no account {self._account} here"
            listed = self._members[self._member].get("qos")
            if "qos" in self._enforced and self._qos and listed and self._qos not in listed.split(","):
                return f"account {self._account} may not use the QOS {self._qos}"
        # Before 23.02 these lists did not reach down to sub-accounts, so each is read in the job's favour.
        for noun, key, names in (("account", "Accounts", self._accounts()), ("QOS", "Qos", [self._qos])):
            allowed = self._partition.get(f"Allow{key}", "ALL").lower().split(",")
            denied = self._partition.get(f"Deny{key}", "").lower().split(",")
            if any(names) and (names[0] in denied or {"all", *names}.isdisjoint(allowed)):
                return f"is closed to the {noun} {names[0]}"
        return None

    def over_limit(self, option: Option) -> str | None:
        """The limit that the job exceeds, if any. A QOS's limit wins over that of the login's association."""
        if "limits" not in self._enforced:
            return None
        holders = [(f"QOS {name}", self._inventory.setting("qos", name)) for name in self._in_force]
        holders.append((f"account {self._account}", self._members.get(self._member, {})))
        limits: dict[tuple[str, str], tuple[str, int]] = {}
        for holder, fields in reversed(holders):
            limits |= {key: (holder, most) for key, most in _limits(fields).items()}
        part = option.parts[0]
        for (scope, name), (holder, most) in limits.items():
            if name == "time":
                if (option.walltime or 0) > most:
                    asked, limit = map(units.format_duration, (option.walltime or 0, most))
                    return f"needs {asked}; the time limit of {holder} is {limit}"
                continue
            whole = part.fewest_nodes if name == "nodes" else option.total(name)
            if (needed := whole if scope == "job" else part.on_one_node.get(name, 0)) > most:
                return (
                    f"needs {words(name, needed)}; the limit of {holder} is {number(name, most)} per {scope}"
                )
        return None

    def submit_cap(self) -> tuple[str | None, int | None]:
        """The lowest cap on the login's queued jobs, and whose it is. A QOS's wins over the association's."""
        if "limits" not in self._enforced:
            return None, None
        caps = self._inventory.setting("submit_caps")
        own = [*(f"a user in QOS {name}" for name in self._in_force), f"the login in account {self._member}"]
        shared = [f"{who}QOS {name}" for name in self._in_force for who in ("", "an account in ")]
        shared += [f"account {name}" for name in self._accounts()]
        holders = [*[name for name in own if name in caps][:1], *(name for name in shared if name in caps)]
        return min(
            ((name, int(caps[name])) for name in holders), key=lambda cap: cap[1], default=(None, None)
        )

    def quotas(self, option: Option) -> dict[str, float]:
        holders = [f"{who}QOS {name}" for name in self._in_force for who in ("", "a user in ")]
        holders += [f"the login in account {self._member}", *(f"account {name}" for name in self._accounts())]
        needs = {"jobs": 1, "CPUs": option.total(CPUS), "GPUs": option.total(GPUS)}
        wanted = {quota_name(noun, holder): amount for holder in holders for noun, amount in needs.items()}
        return {name: amount for name, amount in wanted.items() if name in self._inventory.shared}


def _limits(fields: Attributes) -> dict[tuple[str, str], int]:
    found = {}
    if minutes := count(fields.get("MaxWallPJ")):
        found["job", "time"] = minutes * 60
    for scope, key in (("job", "MaxTRESPJ"), ("node", "MaxTRESPN")):
        for name, text in values.resources(fields.get(key, "")).items():
            if name in _RESOURCES and (most := count(text)) is not None:
                found[scope, _RESOURCES[name]] = most * 1024**2 if name == "mem" else most
    return found
