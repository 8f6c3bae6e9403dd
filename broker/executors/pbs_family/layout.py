"""Spreading a request's tasks over nodes, for schedulers that are told what to put on each."""

from msgspec import Struct

from broker.messages import units
from broker.messages.job import Resources
from broker.messages.states import Code, Refusal


class Share(Struct, frozen=True):
    """A number of nodes, and the tasks on each. None leaves the tasks to the directives or the site."""

    nodes: int
    tasks: int | None


def shapes(wanted: Resources) -> bool:
    """Whether the request says how many nodes, tasks or CPUs."""
    return bool(wanted.nodes or wanted.tasks or wanted.tasks_per_node or wanted.cpus_per_task)


def check(wanted: Resources, scheduler: str, path: str) -> None:
    for name in ("tasks_per_socket", "tasks_per_core"):
        if getattr(wanted, name):
            raise Refusal(Code.UNSUPPORTED, f"{path}.{name}: {scheduler} does not place tasks within a node")
    if wanted.max_nodes and wanted.max_nodes != (wanted.nodes or 1):
        raise Refusal(Code.UNSUPPORTED, f"{path}.max_nodes: {scheduler} takes an exact number of nodes")


def spread(wanted: Resources, usual_nodes: int) -> list[Share]:
    """`usual_nodes` is the number that the directives ask for."""
    tasks, each = wanted.tasks, wanted.tasks_per_node
    if not tasks:
        return [Share(wanted.nodes or usual_nodes, each)]
    nodes = wanted.nodes or wanted.max_nodes or (-(-tasks // each) if each else min(usual_nodes, tasks))
    if tasks < nodes:
        raise Refusal(Code.INVALID, f"resources.tasks: {tasks} would leave some of {nodes} nodes with none")
    if each and tasks > nodes * each:
        raise Refusal(Code.INVALID, f"resources.tasks: {tasks} do not fit on {nodes} nodes with {each} each")
    fewest, fuller = divmod(tasks, nodes)
    return [share for share in (Share(fuller, fewest + 1), Share(nodes - fuller, fewest)) if share.nodes]


def size(count: int) -> str:
    """Bytes as both schedulers spell them: whole numbers only."""
    return units.format_size(count).lower().removesuffix("b") + "b"
