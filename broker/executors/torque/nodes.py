"""Resources as `nodes=COUNT:ppn=N:gpus=N+…`."""

from collections.abc import Mapping
from typing import get_args

from msgspec import Struct

from broker.executors.pbs_family import attributes, layout
from broker.messages import units
from broker.messages.job import Resources
from broker.messages.states import Code, Refusal
from broker.messages.torque import GpuMode, TorqueNodes

GPU_WORDS = (*get_args(GpuMode), "exclusive", "reseterr")


class Request(Struct):
    """One part of `nodes=`."""

    head: str  # This is a count, a host or a property.
    numbers: dict[str, str]  # The keys are `ppn`, `gpus` and `mics`.
    words: list[str]  # These are properties, and the mode of the GPUs.

    @property
    def count(self) -> int:
        return max(attributes.integer(self.head) or 1, 1)

    def __str__(self) -> str:
        return ":".join(
            [self.head, *(f"{name}={value}" for name, value in self.numbers.items()), *self.words]
        )


def parse(text: str) -> list[Request]:
    requests = []
    for part in text.partition("#")[0].split("+"):
        head, *rest = part.split(":")
        numbers = {name: value for name, has, value in (item.partition("=") for item in rest) if has}
        requests.append(Request(head, numbers, [item for item in rest if "=" not in item]))
    return requests


def total(text: str, name: str, default: int) -> int:
    """The processors or GPUs that a `nodes=` value asks for in all."""
    return sum(part.count * (attributes.integer(part.numbers.get(name)) or default) for part in parse(text))


def overlaid(given: Mapping[str, str], wanted: Resources, typed: list[TorqueNodes]) -> dict[str, str]:
    """The resource list `given`, with the request laid over it and all else left as it is."""
    resources = dict(given)
    if wanted.walltime:
        resources["walltime"] = wanted.walltime
    # `procs` and `ncpus` are other ways to ask for processors, which would be added to `nodes`.
    loose = given.get("procs") or given.get("ncpus")
    requests = parse(given.get("nodes") or (f"1:ppn={loose}" if loose else "1"))
    if typed or layout.shapes(wanted) or wanted.gpus or (wanted.gpus == 0 and "nodes" in given):
        requests = [_typed(part, wanted) for part in typed] or _reshaped(requests, wanted)
        _, hash_sign, suffix = ("" if typed else given.get("nodes", "")).partition("#")
        resources["nodes"] = "+".join(map(str, requests)) + hash_sign + suffix
        for name in ("procs", "ncpus"):
            resources.pop(name, None)
    if wanted.memory:
        # `mem` is for the whole job; `pmem` would cap each process below it.
        resources["mem"] = layout.size(units.parse_size(wanted.memory) * sum(part.count for part in requests))
        resources.pop("pmem", None)
    return resources


def _reshaped(requests: list[Request], wanted: Resources) -> list[Request]:
    if not (wanted.nodes or wanted.tasks):
        return [_equipped(part, wanted.tasks_per_node, wanted) for part in requests]
    field = "resources.nodes" if wanted.nodes else "resources.tasks"
    shares = layout.spread(wanted, sum(part.count for part in requests))
    if len(shares) == 1 and shares[0].nodes == sum(part.count for part in requests):
        return [_equipped(part, shares[0].tasks, wanted) for part in requests]
    kinds = {
        str(_equipped(Request("1", part.numbers, part.words), shares[0].tasks, wanted)) for part in requests
    }
    if len(kinds) > 1 or not all(part.head.isdigit() for part in requests):
        raise Refusal(Code.UNSUPPORTED, f"{field}: the job names nodes, or several kinds; use torque.nodes")
    model = requests[0]
    return [
        _equipped(Request(str(share.nodes), model.numbers, model.words), share.tasks, wanted)
        for share in shares
    ]


def _equipped(request: Request, tasks: int | None, wanted: Resources) -> Request:
    numbers, words = dict(request.numbers), request.words
    if tasks or wanted.cpus_per_task:
        numbers["ppn"] = str((tasks or 1) * (wanted.cpus_per_task or 1))
    if wanted.gpus:
        numbers["gpus"] = str(wanted.gpus)
    elif wanted.gpus == 0 and "gpus" in numbers:
        del numbers["gpus"]
        words = [word for word in words if word not in GPU_WORDS]
    return Request(request.head, numbers, words)


def _typed(typed: TorqueNodes, wanted: Resources) -> Request:
    request = _equipped(Request(typed.host or str(typed.count), {}, []), wanted.tasks_per_node, wanted)
    own = {"ppn": typed.ppn, "mics": typed.mics, "gpus": typed.gpus}
    numbers = request.numbers | {name: str(value) for name, value in own.items() if value is not None}
    request.numbers = {name: numbers[name] for name in own if numbers.get(name, "0") != "0"}
    if typed.gpu_mode and "gpus" not in request.numbers:
        raise Refusal(Code.INVALID, "job.torque.nodes: `gpu_mode` needs `gpus`")
    request.words = [typed.gpu_mode] if typed.gpu_mode else []
    request.words += typed.properties
    return request
