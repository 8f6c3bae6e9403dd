"""The `job.torque` section."""

from typing import Annotated, Literal

from msgspec import Meta

from broker.messages.fields import Amount, Count, Strict, Word, doc
from broker.messages.resource_lists import SiteResources, check_resources

GpuMode = Literal["default", "shared", "exclusive_thread", "exclusive_process"]


class TorqueNodes(Strict, kw_only=True):
    """One request for equal nodes. What is left out comes from `job.resources`."""

    count: Annotated[Count, doc("How many such nodes.")] = 1
    host: Annotated[Word | None, doc("One node by name, in place of a count.")] = None
    ppn: Annotated[Count | None, doc("Processors on each.")] = None
    gpus: Annotated[Amount | None, doc("GPUs on each.")] = None
    gpu_mode: Annotated[GpuMode | None, doc("The compute mode of those GPUs.")] = None
    mics: Annotated[Amount | None, doc("Xeon Phi coprocessors on each.")] = None
    properties: Annotated[list[Word], Meta(max_length=64), doc("Properties that each must have.")] = []

    def __post_init__(self) -> None:
        if self.host and (self.count != 1 or self.host.isdigit()):
            raise ValueError("`host` names one node, so it is not a number and takes no `count`")
        if any("+" in word for word in (self.host or "", *self.properties)):
            raise ValueError("`host` and `properties` cannot hold `+`, which starts another node request")


class TorqueOptions(Strict, kw_only=True):
    """What is particular to Torque. Other schedulers ignore it."""

    nodes: Annotated[
        list[TorqueNodes],
        Meta(max_length=256),
        doc("The parts of `nodes=`. They take the place of `resources.nodes` and `resources.tasks`."),
    ] = []
    resources: Annotated[
        SiteResources, doc("Other `-l` resources, such as `pmem`, or `qos` and `advres` for Moab and Maui.")
    ] = {}

    def __post_init__(self) -> None:
        if any(name.lower() == "select" for name in self.resources):
            raise ValueError("`resources`: Torque accepts `select` and then ignores it; use `nodes`")
        check_resources(self.resources, ("nodes", "mem", "walltime"))
