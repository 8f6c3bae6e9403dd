"""Made-up and recorded listings, read by the real parsers."""

import json
import re
from pathlib import Path

import msgspec

from broker import config
from broker.executors.interface import CommandResult
from broker.executors.requirements_cache import ClusterInventory, RequirementsCache
from broker.messages.job import Job
from broker.placement.capacity import ClusterCapacity
from broker.placement.cluster_view import ClusterView, SiteSnapshot
from broker.placement.feasibility import FeasibilityChecker
from broker.placement.inventory import InventoryListing, Summary

RECORDINGS = Path(__file__).parent / "recordings"
NOW = 1_800_000_000.0


def job(*directives, **fields):
    return msgspec.convert({"script": "".join(f"{line}\n" for line in directives) + "true", **fields}, Job)


def survey(scheduler, **settings):
    table = {"scheduler": scheduler, "host": "login", **settings}
    return ClusterInventory(config.parse({"clusters": {"alpha": table}}).clusters["alpha"])


def answering(answers):
    """A `RunCommand` that gives each section of a query its text, by the section's name. Others fail."""

    async def run(line):
        names = re.findall(r"#hb# (\S+) %s", line)
        return CommandResult(
            0, "".join(f"{answers.get(it, '')}\n#hb# {it} {int(it not in answers)}\n" for it in names), ""
        )

    return run


def recorded(name):
    return json.loads((RECORDINGS / f"{name}.json").read_text())


def fit(scheduler, inventory, request, **settings):
    return FeasibilityChecker(ClusterCapacity(inventory)).fit(
        survey(scheduler, **settings).requirements(request, inventory)
    )


def slurm_node(name, cpus=8, used=0, gpus=0, state="IDLE", partitions="batch", memory_used=0, more=""):
    gres = f"Gres=gpu:a100:{gpus}(S:0-1)\n   GresUsed=gpu:a100:0(IDX:N/A)" if gpus else "Gres=(null)"
    return (
        f"NodeName={name} Arch=x86_64 CoresPerSocket={cpus // 2}\n"
        f"   CPUAlloc={used} CPUEfctv={cpus} CPUTot={cpus} CPULoad=1.07\n"
        f"   AvailableFeatures=ib\n   ActiveFeatures=ib\n   {gres}\n"
        f"   NodeAddr={name} NodeHostName={name} Version=22.05.8\n   OS=Linux 6.1.0 #1 SMP\n"
        f"   RealMemory=256000 AllocMem={memory_used} FreeMem=21465 Sockets=2 Boards=1\n"
        f"   State={state} ThreadsPerCore=1 TmpDisk=0 Weight=1 Owner=N/A MCS_label=N/A\n"
        f"   Partitions={partitions}\n   BootTime=2026-12-31T08:01:53 SlurmdStartTime=2026-12-31T08:12:36\n"
        f"   CfgTRES=cpu={cpus},mem=250G,billing={cpus}\n   AllocTRES=\n{more}\n"
    )


def slurm_answers(nodes, partitions=("batch Default=YES State=UP",), jobs=""):
    return {
        "config": "SelectType              = select/cons_tres\n",
        "groups": "users",
        "login": "user=svc uid=1000",
        "nodes": "".join(nodes),
        "partitions": "".join(f"PartitionName={it}\n" for it in partitions),
        "jobs": jobs,
    }


async def slurm(nodes, **more):
    return await survey("slurm").listing(answering(slurm_answers(nodes, **more)))


def outlook(clusters, **settings):
    """`clusters` has each one's inventory or its whole `SiteSnapshot`. `settings` adds to its table."""
    tables = {name: {"scheduler": "slurm", "host": name, **settings.get(name, {})} for name in clusters}
    found = ClusterView(config.parse({"clusters": tables}), RequirementsCache())
    found.learn({name: it if isinstance(it, SiteSnapshot) else snapshot(it) for name, it in clusters.items()})
    return found


def snapshot(inventory, age=0, shown=(), error=None, **more):
    summary = Summary(time=NOW - age, settings_time=NOW - age, error=error)
    return SiteSnapshot(summary=summary, listing=InventoryListing(inventory, list(shown)), **more)
