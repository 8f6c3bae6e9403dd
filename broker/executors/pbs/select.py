"""Resources as `select=` and `place=`."""

import re
from collections.abc import Mapping

from broker.executors.pbs_family import attributes, layout
from broker.messages import units
from broker.messages.job import Resources
from broker.messages.pbs import PbsChunk, PbsPlacement
from broker.messages.states import Code, Refusal

SelectChunk = tuple[int, dict[str, str]]

# Outside `select` these are totals for the job, and qsub refuses them beside it.
_TOTALS = ("ncpus", "mpiprocs", "mem", "vmem", "ngpus")
_PER_CHUNK = ("ompthreads", "host", "vnode", "arch")
_SHAPE = ("ncpus", "mpiprocs", "ompthreads")
_ARRANGEMENTS = ("free", "pack", "scatter", "vscatter")
_PART = re.compile(r"""(?>(?:[^:'"]++|'[^']*+'|"[^"]*+"|['"])+)""")


def overlaid(given: Mapping[str, str], wanted: Resources, typed: list[PbsChunk]) -> dict[str, str]:
    """The resource list `given`, with the request laid over it and all else left as it is."""
    resources = dict(given)
    if wanted.walltime:
        resources["walltime"] = wanted.walltime
    if not (typed or layout.shapes(wanted) or wanted.memory or wanted.gpus is not None):
        return resources
    arrangement = None if typed else _implied(given)
    if typed:
        chunks = [_typed(chunk, wanted) for chunk in typed]
    elif _only_tasks(given, wanted):
        chunks = [(wanted.tasks or 1, _shaped({}, 1, wanted.cpus_per_task))]
    else:
        chunks = _reshaped(chunks_of(given), wanted)
        for _, chunk in chunks:
            _equip(chunk, wanted)
        # PBS may put several chunks on one node, so a count of nodes needs an arrangement that keeps them
        # apart.
        if wanted.nodes or wanted.tasks_per_node:
            arrangement = "scatter" if sum(count for count, _ in chunks) > 1 else arrangement
    return _with_place(_selecting(resources, chunks), {"arrangement": arrangement})


def _selecting(resources: Mapping[str, str], chunks: list[SelectChunk]) -> dict[str, str]:
    rest = {name: value for name, value in resources.items() if name not in ("nodes", *_TOTALS, *_PER_CHUNK)}
    rest["select"] = "+".join(
        ":".join([str(count), *(f"{name}={value}" for name, value in (chunk or {"ncpus": "1"}).items())])
        for count, chunk in chunks
    )
    return rest


def placed(resources: dict[str, str], exclusive: bool, place: PbsPlacement | None) -> dict[str, str]:
    place = place or PbsPlacement()
    sharing = place.sharing or ("exclhost" if exclusive else None)
    if exclusive and sharing == "shared":
        raise Refusal(Code.INVALID, "job.pbs.place.sharing: `shared` contradicts job.exclusive")
    parts = {
        "arrangement": place.arrangement,
        "sharing": sharing,
        "group": place.group and f"group={place.group}",
    }
    if any(parts.values()) and "select" not in resources:
        # qsub takes `place` only beside `select`.
        parts["arrangement"] = place.arrangement or _implied(resources)
        resources = _selecting(resources, chunks_of(resources))
    return _with_place(resources, parts)


def _implied(given: Mapping[str, str]) -> str | None:
    """The arrangement that the old `nodes=` stands for."""
    return "scatter" if "nodes" in given and "place" not in given else None


def _placement(resources: Mapping[str, str]) -> dict[str, str]:
    return {
        "arrangement" if part in _ARRANGEMENTS else "group" if "=" in part else "sharing": part
        for part in resources.get("place", "").split(":")
        if part
    }


def _with_place(resources: dict[str, str], parts: Mapping[str, str | None]) -> dict[str, str]:
    if wanted := {kind: part for kind, part in parts.items() if part}:
        resources["place"] = ":".join((_placement(resources) | wanted).values())
    return resources


def _only_tasks(given: Mapping[str, str], wanted: Resources) -> bool:
    """Whether nothing is counted by the node, so that the tasks may go anywhere."""
    by_node = wanted.nodes or wanted.max_nodes or wanted.tasks_per_node or wanted.memory or wanted.gpus
    if not wanted.tasks or by_node:
        return False
    if "select" in given:  # In an update, the job may have the `select` that `overlaid` wrote for such tasks.
        pattern = r"\d+:ncpus=\d+:mpiprocs=1(:ompthreads=\d+)?"
        mine = re.fullmatch(pattern, given["select"]) and _placement(given).get("arrangement") == "free"
        return bool(mine and (wanted.cpus_per_task or ":ncpus=1:" in given["select"]))
    return not any(name in given for name in ("nodes", "mem", "vmem", "ngpus", *_PER_CHUNK))


def chunks_of(given: Mapping[str, str]) -> list[SelectChunk]:
    """What a resource list asks for, in any of the three ways to write it."""
    if "select" in given:
        return [_chunk(text, old=False) for text in given["select"].split("+")]
    chunks = [_chunk(text, old=True) for text in given.get("nodes", "1").split("+")]
    hosts = sum(count for count, _ in chunks) or 1
    for _, chunk in chunks:
        chunk |= {name: given[name] for name in _PER_CHUNK if name in given}
        for name in (name for name in _TOTALS if name in given):
            total = attributes.size(given[name]) if "mem" in name else attributes.integer(given[name])
            share = -(-(total or 0) // hosts)
            chunk[name] = given[name] if not total else layout.size(share) if "mem" in name else str(share)
    return chunks


def _chunk(text: str, old: bool) -> SelectChunk:
    count = 1
    chunk: dict[str, str] = {}
    for position, part in enumerate(_PART.findall(text)):
        name, has_value, value = part.partition("=")
        if not position and (number := attributes.integer(part)) is not None:
            count = number
            if count < 0:
                raise Refusal(Code.INVALID, f"job.script: `#PBS -l` asks for {count} chunks or nodes")
        elif old and name == "ppn":
            chunk |= {"ncpus": value, "mpiprocs": value}
        elif old and not has_value:
            chunk |= {name: "True"} if position else {"host": name}
        else:
            chunk[name.lower()] = value
    return count, chunk


def _reshaped(chunks: list[SelectChunk], wanted: Resources) -> list[SelectChunk]:
    if not (wanted.nodes or wanted.tasks):
        return [
            (count, _shaped(chunk, wanted.tasks_per_node, wanted.cpus_per_task)) for count, chunk in chunks
        ]
    model = chunks[0][1]
    differing = {name for _, chunk in chunks for name, _ in chunk.items() ^ model.items()}
    if differing - set(_SHAPE if wanted.tasks or wanted.tasks_per_node else ()):
        field = "nodes" if wanted.nodes else "tasks"
        raise Refusal(
            Code.UNSUPPORTED, f"resources.{field}: the job has chunks of several kinds; use pbs.chunks"
        )
    shares = layout.spread(wanted, sum(count for count, _ in chunks) or 1)
    return [(share.nodes, _shaped(model, share.tasks, wanted.cpus_per_task)) for share in shares]


def _shaped(chunk: dict[str, str], tasks: int | None, threads: int | None) -> dict[str, str]:
    if not (tasks or threads):
        return dict(chunk)
    ranks, cpus = attributes.integer(chunk.get("mpiprocs")), attributes.integer(chunk.get("ncpus"))
    if threads:
        each = threads
    else:  # `ncpus` alone is a count of CPUs, which the tasks now replace.
        each = attributes.integer(chunk.get("ompthreads")) or (max(cpus // ranks, 1) if cpus and ranks else 1)
    shape = {"ncpus": str((tasks or ranks or 1) * each)}
    if tasks:
        shape["mpiprocs"] = str(tasks)
    if threads:
        shape["ompthreads"] = str(threads)
    return chunk | shape


def _equip(chunk: dict[str, str], wanted: Resources) -> None:
    if wanted.memory:
        chunk["mem"] = layout.size(units.parse_size(wanted.memory))
    if wanted.gpus:
        chunk["ngpus"] = str(wanted.gpus)
    elif wanted.gpus == 0:
        chunk.pop("ngpus", None)  # A site without GPUs does not know the name.


def _typed(typed: PbsChunk, wanted: Resources) -> SelectChunk:
    tasks = wanted.tasks_per_node if typed.mpiprocs is None else typed.mpiprocs
    chunk = _shaped({}, tasks, typed.ompthreads or wanted.cpus_per_task)
    _equip(chunk, wanted)
    _equip(chunk, Resources(memory=typed.mem, gpus=typed.ngpus))
    own = {"ncpus": typed.ncpus, "mpiprocs": typed.mpiprocs, **typed.resources}
    return typed.count, chunk | {name: str(value) for name, value in own.items() if value is not None}
