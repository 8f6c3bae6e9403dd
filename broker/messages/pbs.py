"""The `job.pbs` section."""

from typing import Annotated, Literal

from msgspec import Meta

from broker.messages import units
from broker.messages.fields import Amount, Count, Size, Strict, Word, doc
from broker.messages.resource_lists import SiteResources, check_resources


class PbsChunk(Strict, kw_only=True):
    """Equal sets of resources, each on one host. What is left out comes from `job.resources`."""

    count: Annotated[Count, doc("How many such chunks.")] = 1
    ncpus: Annotated[Amount | None, doc("CPUs in each.")] = None
    mpiprocs: Annotated[Amount | None, doc("MPI ranks in each.")] = None
    ompthreads: Annotated[Count | None, doc("OpenMP threads for each rank.")] = None
    mem: Annotated[Size | None, doc("Memory in each.")] = None
    ngpus: Annotated[Amount | None, doc("GPUs in each.")] = None
    resources: Annotated[
        SiteResources, doc("Other host-level resources, such as `host` or a site's own.")
    ] = {}

    def __post_init__(self) -> None:
        self.mem = units.canonical_size("mem", self.mem)
        check_resources(self.resources, ("ncpus", "mpiprocs", "ompthreads", "mem", "ngpus"), in_chunk=True)


class PbsPlacement(Strict, kw_only=True):
    """Where the chunks go: the parts of `place=`."""

    arrangement: Annotated[
        Literal["free", "pack", "scatter", "vscatter"] | None,
        doc("Anywhere, all on one host, one to a host, or one to a vnode."),
    ] = None
    sharing: Annotated[
        Literal["shared", "excl", "exclhost"] | None, doc("Whether other jobs may use the vnodes or hosts.")
    ] = None
    group: Annotated[Word | None, doc("A resource whose value all the hosts must share.")] = None


class PbsOptions(Strict, kw_only=True):
    """What is particular to OpenPBS and PBS Pro. Other schedulers ignore it."""

    chunks: Annotated[
        list[PbsChunk],
        Meta(max_length=256),
        doc("The parts of `select=`. They take the place of `resources.nodes` and `resources.tasks`."),
    ] = []
    place: Annotated[PbsPlacement | None, doc("Where the chunks go.")] = None
    resources: Annotated[SiteResources, doc("Job-wide resources, such as `cput` or a site's licences.")] = {}
    project: Annotated[Word | None, doc("The project (`-P`).")] = None

    def __post_init__(self) -> None:
        check_resources(self.resources, ("select", "place", "nodes", "ncpus", "mem", "ngpus", "walltime"))
