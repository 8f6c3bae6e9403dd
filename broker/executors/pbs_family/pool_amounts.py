"""What a `#PBS` directive asks of a pool. See `Executor.pool_amounts`."""

from collections.abc import Callable

from broker.executors import pooling
from broker.executors.pbs_family import attributes

_RESOURCES: dict[str, tuple[str, Callable[[str], int | None]]] = {
    "walltime": ("walltime", attributes.seconds),
    "mem": ("memory", attributes.size),
    **dict.fromkeys(("select", "nodes"), ("nodes", attributes.integer)),
    **dict.fromkeys(("ncpus", "ppn"), ("cpus", attributes.integer)),
    **dict.fromkeys(("ngpus", "gpus"), ("gpus", attributes.integer)),
}


def of(option: list[str]) -> dict[str, int | None] | None:
    flag, value = option[0], option[-1]
    if flag == "-V" or (flag, value) == ("-r", "n") or (flag == "-S" and pooling.is_usual_shell(value)):
        return {}
    items = value.split(":") if value.startswith(("select=", "nodes=")) else [value]
    pairs = [item.partition("=")[::2] for item in items]
    if flag != "-l" or "+" in value or any(name not in _RESOURCES for name, _ in pairs):
        return None
    return {_RESOURCES[name][0]: _RESOURCES[name][1](text) for name, text in pairs}
