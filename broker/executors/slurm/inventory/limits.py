"""Slurm's settings, and the limits that accounting puts on the login."""

import re
from collections.abc import Mapping

from broker.executors import unreadable
from broker.executors.inventory_reader import count
from broker.executors.slurm import values
from broker.executors.slurm.inventory.notation import pairs
from broker.messages.inventory import Capacity
from broker.placement.inventory import Attributes

NEEDED = {
    "config": "scontrol show config",
    "groups": "id -Gn || :",
    "login": 'echo "user=$me uid=$(id -u)" '
    '"partition=$SBATCH_PARTITION account=$SBATCH_ACCOUNT qos=$SBATCH_QOS"',
}
OPTIONAL = {
    "qos": "sacctmgr -nP show qos format=name,flags,maxjobspu,maxtrespu",
    "associations": 'sacctmgr -nP show assoc user="$me" format=cluster,account,partition,qos,defaultqos',
}
_USAGE = {"usage": 'scontrol -o show assoc_mgr users="$me" flags=users,assoc,qos'}
_CONFIG = re.compile(
    r"^(AccountingStorageEnforce|CliFilterPlugins|ClusterName|(?:Def|Max)MemPer(?:CPU|Node)|JobSubmitPlugins"
    r"|MaxArraySize|SelectType|SelectTypeParameters) += (.*)$",
    re.MULTILINE,
)
_PER_JOB = ("MaxWallPJ", "MaxTRESPJ", "MaxTRESPN")
# A limit, or N for none, and in brackets how much is in use.
_QUOTA = re.compile(r"(\d+|N)\((\d+)\)")
COUNTED = {"jobs": "jobs", "cpu": "CPUs", "gres/gpu": "GPUs"}

Settings = dict[str, dict[str, Attributes]]


def usage_commands(settings: Mapping[str, str]) -> Mapping[str, str]:
    enforced = dict(_CONFIG.findall(settings["config"])).get("AccountingStorageEnforce", "")
    return _USAGE if "assoc" in enforced else {}


def quota_name(noun: str, holder: str) -> str:
    return f"{noun} under the quota of {holder}"


def read(answers: Mapping[str, str]) -> tuple[Settings, dict[str, Capacity]]:
    config, login = dict(_CONFIG.findall(answers["config"])), pairs(answers["login"])
    if "SelectType" not in config:
        unreadable.report("scontrol show config", answers["config"])
    if answers.get("usage", "").strip() and "Association Manager state" not in answers["usage"]:
        unreadable.report("scontrol show assoc_mgr", answers["usage"])
    settings: Settings = {
        "config": {"": config},
        "login": {"": login},
        "qos": {},
        "account": {},
        "member": {},
        "submit_caps": {"": {}},
    }
    shared: dict[str, Capacity] = {}
    for row in _rows(answers.get("associations", ""), 5):
        if row[0] == config.get("ClusterName"):
            settings["member"][f"{row[1]} {row[2]}".strip()] = {"qos": row[3], "default_qos": row[4]}
    in_use: dict[str, Attributes] = {}
    for line in answers.get("usage", "").splitlines():
        fields = pairs(line.partition(" Account Limits=")[0])
        if line.startswith("UserName=") and _name(fields["UserName"]) == login.get("user"):
            login["default_account"] = values.text(fields.get("DefAccount", "")) or ""
        elif line.startswith("QOS="):
            name = _name(fields["QOS"])
            settings["qos"][name] = {key: fields[key] for key in _PER_JOB if fields.get(key)}
            shared |= _quotas(f"QOS {name}", fields.get("GrpJobs"), fields.get("GrpTRES"))
            own = re.search(rf"[ (]{login.get('uid')}\)?=\{{([^}}]*)", line.partition(" User Limits=")[2])
            in_use[name] = pairs(own[1]) if own else {}
            _submit_cap(settings, f"QOS {name}", fields.get("GrpSubmitJobs"))
            # These two are the same for everyone, and are shown beside each user and account that has jobs.
            for who, key in (("a user", "MaxSubmitJobsPU"), ("an account", "MaxSubmitJobsPA")):
                _submit_cap(settings, f"{who} in QOS {name}", line.partition(f"{key}=")[2])
        elif line.startswith("ClusterName=") and _name(fields.get("UserName", "")) in ("", login.get("user")):
            _association(fields, settings, shared)
    for name, flags, jobs, resources in _rows(answers.get("qos", ""), 4):
        settings["qos"].setdefault(name, {})["flags"] = flags
        used = in_use.get(name, {})
        usage = {"jobs": used.get("MaxJobsPU", ""), **values.resources(used.get("MaxTRESPU", ""))}
        for kind, limit in {"jobs": jobs, **values.resources(resources)}.items():
            if kind in COUNTED and (most := count(limit)) is not None:
                taken = _QUOTA.fullmatch(usage.get(kind, ""))
                key = quota_name(COUNTED[kind], f"a user in QOS {name}")
                shared[key] = Capacity(free=most - (int(taken[2]) if taken else 0))
    return settings, shared if "limits" in config.get("AccountingStorageEnforce", "") else {}


def _association(fields: Attributes, settings: Settings, shared: dict[str, Capacity]) -> None:
    account = fields.get("Account", "")
    if not fields.get("UserName"):
        settings["account"][account] = {"parent": _name(fields.get("ParentAccount", ""))}
        _submit_cap(settings, f"account {account}", fields.get("GrpSubmitJobs"))
        shared |= _quotas(f"account {account}", fields.get("GrpJobs"), fields.get("GrpTRES"))
        return
    key = f"{account} {fields.get('Partition', '')}".strip()
    settings["member"].setdefault(key, {}).update((it, fields[it]) for it in _PER_JOB if fields.get(it))
    for name in ("GrpSubmitJobs", "MaxSubmitJobs"):
        _submit_cap(settings, f"the login in account {key}", fields.get(name))
    jobs = fields.get("MaxJobs") or fields.get("GrpJobs")
    shared |= _quotas(f"the login in account {key}", jobs, fields.get("GrpTRES"))


def _submit_cap(settings: Settings, holder: str, text: str | None) -> None:
    if (quota := _QUOTA.match(text or "")) and quota[1] != "N":
        caps = settings["submit_caps"][""]
        caps[holder] = min(quota[1], caps.get(holder, quota[1]), key=int)


def _quotas(holder: str, jobs: str | None, resources: str | None) -> dict[str, Capacity]:
    found = {}
    for kind, text in {"jobs": jobs or "", **values.resources(resources or "")}.items():
        if kind not in COUNTED or not text:
            continue
        if not (quota := _QUOTA.fullmatch(text)):
            unreadable.report("scontrol show assoc_mgr", f"{holder}: {kind}={text}")
        elif quota[1] != "N":
            found[quota_name(COUNTED[kind], holder)] = Capacity(free=int(quota[1]) - int(quota[2]))
    return found


def _rows(text: str, width: int) -> list[list[str]]:
    rows = []
    for line in filter(None, text.splitlines()):
        if len(row := line.split("|")) == width:
            rows.append(row)
        else:
            unreadable.report("sacctmgr", line)
    return rows


def _name(field: str) -> str:
    """The name without the number that Slurm prints after it in brackets."""
    return field.partition("(")[0]
