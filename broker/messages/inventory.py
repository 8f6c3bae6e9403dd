"""Clusters, their queues and nodes, in one shape for every scheduler."""

from typing import Annotated, Literal

from broker.messages.fields import Open, Time, doc

Health = Literal["up", "down", "unknown"]
NodeState = Literal["free", "partly_used", "full", "reserved", "offline", "down", "unknown"]


class Node(Open, kw_only=True):
    """One compute node."""

    name: Annotated[str, doc("The node's name.")]
    state: Annotated[NodeState, doc("Its state, in the broker's words.")]
    native_state: Annotated[str, doc("Its state, in the scheduler's words.")]


class ClusterInfo(Open, kw_only=True):
    """One cluster, as the tenant's login sees it."""

    cluster: Annotated[str, doc("The cluster's name.")]
    scheduler: Annotated[str, doc("`slurm`, `pbs`, `torque` or `sge`.")]
    labels: Annotated[dict[str, str], doc("The operator's labels, which `selector` matches.")] = {}
    health: Annotated[Health, doc("Whether the broker can work there.")]
    cause: Annotated[str | None, doc("What is wrong, when it is down.")] = None
    since: Annotated[Time | None, doc("When its health last changed.")] = None
    jobs: Annotated[dict[str, int], doc("The tenant's unfinished jobs there, by state.")] = {}


class Verdict(Open, kw_only=True):
    """Whether one cluster can start a job."""

    cluster: Annotated[str, doc("The cluster's name.")]
    verdict: Annotated[Literal["now", "later", "never"], doc("When the job could start there.")]
    reasons: Annotated[list[str], doc("Why, in plain words.")]
