"""The `job.sge` section."""

from typing import Annotated

from msgspec import Meta

from broker.messages.fields import Strict, Word, doc

# Patterns such as `mpi*` and `*@@gpu` are allowed. Commas, blanks and `=` would start another item.
Selector = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_*][A-Za-z0-9_.@*?+-]*$(?!\n)", max_length=256)]
Value = (
    Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.:@*?|&!()\[\]/+-]+$(?!\n)", max_length=1024)]
    | bool
    | Annotated[int, Meta(ge=0, le=2**53)]
    | Annotated[float, Meta(ge=0, le=2**53)]
)
Requests = Annotated[dict[Word, Value], Meta(max_length=64)]


class SgeOptions(Strict, kw_only=True):
    """What is particular to Grid Engine. Other schedulers ignore it."""

    parallel_environment: Annotated[
        Selector | None,
        doc("The parallel environment, instead of the cluster's. `resources` gives the slots."),
    ] = None
    project: Annotated[Word | None, doc("The project (`-P`).")] = None
    hard: Annotated[
        Requests, doc("Resources that the job must get (`-hard -l`), as Grid Engine spells and counts them.")
    ] = {}
    soft: Annotated[Requests, doc("Resources that the job would like (`-soft -l`).")] = {}
    soft_queues: Annotated[
        list[Selector], Meta(max_length=64), doc("Queues that the job would like (`-soft -q`).")
    ] = []
    advance_reservation: Annotated[
        Annotated[int, Meta(ge=1, le=2**32 - 1)] | None,
        doc("The id of the advance reservation to run in (`-ar`)."),
    ] = None
    reserve: Annotated[
        bool | None, doc("Reserve resources while waiting, so that small jobs cannot starve it (`-R`).")
    ] = None
    checkpoint: Annotated[Word | None, doc("The checkpoint environment (`-ckpt`).")] = None
