"""Clusters, their queues and nodes, in one shape for every scheduler. Unknown values are left out."""

from typing import Annotated, Literal

from broker.messages.fields import Open, Time, doc
from broker.messages.operations import Restriction

Health = Literal["up", "down", "login_needed", "unknown"]
NodeState = Literal["free", "partly_used", "full", "reserved", "offline", "down", "unknown"]
QueueState = Literal["open", "stopped", "disabled", "suspended", "load_alarm"]
When = Literal["now", "later", "never"]


class Capacity(Open, gc=False):
    """How much there is of something that jobs use up."""

    total: Annotated[float | None, doc("How much there is in all.")] = None
    free: Annotated[float | None, doc("How much no job has.")] = None


class Node(Open, kw_only=True):
    """One compute node."""

    name: Annotated[str, doc("The node's name.")]
    state: Annotated[NodeState, doc("Its state, in the broker's words.")]
    native_state: Annotated[str, doc("Its state, in the scheduler's words.")]
    note: Annotated[str | None, doc("The administrator's note.")] = None
    cpus: Annotated[int | None, doc("The CPUs, or slots, that the scheduler hands out.")] = None
    free_cpus: Annotated[int | None, doc("Those that no job has.")] = None
    memory_bytes: Annotated[int | None, doc("Its memory.")] = None
    free_memory_bytes: Annotated[
        int | None, doc("Memory that no job has; on Grid Engine and Torque, memory not in use.")
    ] = None
    gpus: Annotated[int | None, doc("Its GPUs.")] = None
    free_gpus: Annotated[int | None, doc("Those that no job has.")] = None
    gpu_model: Annotated[str | None, doc("The GPUs' model; comma-separated if they differ.")] = None
    gpu_mode: Annotated[str | None, doc("The GPUs' compute mode; comma-separated if they differ.")] = None
    mics: Annotated[int | None, doc("Its Xeon Phi coprocessors.")] = None
    sockets: Annotated[int | None, doc("Its processor sockets.")] = None
    numa_boards: Annotated[int | None, doc("Its NUMA boards.")] = None
    features: Annotated[list[str], doc("Features and properties; `name=value` where they have a value.")] = []
    load: Annotated[float | None, doc("Its load average.")] = None
    queues: Annotated[list[str], doc("The queues that it serves.")] = []
    closed_queues: Annotated[dict[str, QueueState], doc("Those that are not open on this node.")] = {}
    jobs: Annotated[int | None, doc("How many jobs it runs, of any user.")] = None
    resources: Annotated[
        dict[str, Capacity], doc("What else jobs can ask of it. The name of a size ends in `_bytes`.")
    ] = {}


class Queue(Open, kw_only=True):
    """One queue or partition."""

    name: Annotated[str, doc("The queue's name.")]
    state: Annotated[
        QueueState,
        doc("A `stopped` queue takes jobs and starts none; a `disabled` one is closed to new jobs."),
    ]
    native_state: Annotated[str, doc("Its state, in the scheduler's words.")]
    default: Annotated[bool, doc("Whether a job that names no queue can go here.")] = False
    allowed: Annotated[bool, doc("False if its access lists keep the login out.")] = True
    routes_to: Annotated[list[str], doc("For a routing queue: where it sends jobs.")] = []
    nodes: Annotated[int | None, doc("How many nodes serve it.")] = None
    max_walltime_seconds: Annotated[int | None, doc("The longest time limit of a job.")] = None
    min_nodes: Annotated[int | None, doc("The fewest nodes of a job.")] = None
    max_nodes: Annotated[int | None, doc("The most nodes of a job.")] = None
    max_cpus: Annotated[int | None, doc("The most CPUs of a job.")] = None
    max_memory_bytes: Annotated[int | None, doc("The most memory of a job, over all its nodes.")] = None
    max_gpus: Annotated[int | None, doc("The most GPUs of a job.")] = None
    pending: Annotated[int | None, doc("Jobs that wait for it, of any user.")] = None
    pending_cpus: Annotated[int | None, doc("The CPUs asked for by those that wait only for room.")] = None
    running: Annotated[int | None, doc("Jobs that run in it, of any user.")] = None


class ParallelEnvironment(Open, kw_only=True):
    """One of Grid Engine's parallel environments."""

    name: Annotated[str, doc("Its name.")]
    slots: Annotated[int, doc("The most slots that its jobs may have together.")]
    allocation_rule: Annotated[str, doc("`$pe_slots`, `$fill_up`, `$round_robin`, or the slots per node.")]
    queues: Annotated[list[str], doc("The queues that offer it.")] = []


class Totals(Open, kw_only=True):
    """A cluster's nodes, added up. Only nodes in service count as free."""

    nodes: Annotated[dict[str, int], doc("How many nodes are in each state.")]
    cpus: Annotated[int, doc("All CPUs.")]
    used_cpus: Annotated[int, doc("Those that jobs have.")]
    free_cpus: Annotated[int, doc("Those that a job could have.")]
    memory_bytes: Annotated[int, doc("All memory.")]
    used_memory_bytes: Annotated[int, doc("What is taken.")]
    free_memory_bytes: Annotated[int, doc("What a job could have.")]
    gpus: Annotated[int, doc("All GPUs.")]
    used_gpus: Annotated[int, doc("Those that jobs have.")]
    free_gpus: Annotated[int, doc("Those that a job could have.")]


class PoolInfo(Open, kw_only=True):
    """One pool of a cluster. The counts are those of the login, and are about a second old."""

    name: Annotated[str, doc("The pool's name.")]
    cpus: Annotated[int, doc("The CPUs of one allocation.")]
    memory_bytes: Annotated[int | None, doc("The memory of one allocation.")] = None
    gpus: Annotated[int, doc("The GPUs of one allocation.")] = 0
    walltime_seconds: Annotated[int, doc("The time limit of one allocation.")]
    max_allocations: Annotated[int, doc("The most allocations that it may have.")]
    running_allocations: Annotated[int, doc("Its allocations that have started.")] = 0
    queued_allocations: Annotated[int, doc("Its allocations that have yet to start.")] = 0
    used_cpus: Annotated[int, doc("The CPUs that its running jobs have.")] = 0
    free_cpus: Annotated[int, doc("The CPUs of its running allocations that no job has.")] = 0
    running_jobs: Annotated[int, doc("The jobs and tasks that run in it.")] = 0
    waiting_jobs: Annotated[int, doc("The jobs and tasks that wait for room in it.")] = 0
    problem: Annotated[str | None, doc("Why its allocations fail, or cannot start.")] = None


class ClusterInfo(Open, kw_only=True):
    """One cluster, as the tenant's login sees it."""

    cluster: Annotated[str, doc("The cluster's name.")]
    scheduler: Annotated[str, doc("`slurm`, `pbs`, `torque`, `sge`, `host`, or a plugin's name.")]
    labels: Annotated[dict[str, str], doc("The operator's labels, which `selector` matches.")] = {}
    health: Annotated[Health, doc("Whether the broker can work there.")]
    cause: Annotated[str | None, doc("What is wrong, when it is down.")] = None
    warning: Annotated[str | None, doc("A problem that does not stop work.")] = None
    since: Annotated[Time | None, doc("When its health last changed.")] = None
    drain: Annotated[Restriction | None, doc("Its drain, if an operator has drained it.")] = None
    jobs: Annotated[dict[str, int], doc("The tenant's unfinished jobs there, by state.")] = {}
    age_seconds: Annotated[float | None, doc("How old the last complete listing is, if there is one.")] = None
    listing_error: Annotated[str | None, doc("Why the latest listing failed, if it did.")] = None
    totals: Annotated[Totals | None, doc("Its size and load.")] = None
    queues: Annotated[list[Queue], doc("Its queues.")] = []
    parallel_environments: Annotated[list[ParallelEnvironment], doc("Its Grid Engine environments.")] = []
    pools: Annotated[list[PoolInfo], doc("Its pools.")] = []


class Verdict(Open, kw_only=True):
    """Whether one cluster can start a job."""

    cluster: Annotated[str, doc("The cluster's name.")]
    verdict: Annotated[When, doc("When the job could start there.")]
    reasons: Annotated[list[str], doc("Why, in plain words.")]
    unmet: Annotated[list[str], doc("The job's soft preferences that this cluster does not meet.")] = []
    age_seconds: Annotated[float | None, doc("How old the listing behind the verdict is.")] = None
    settings_age_seconds: Annotated[
        float | None, doc("How long ago the cluster's limits and access rules were read.")
    ] = None
    dry_run: Annotated[str | None, doc("With `confirm`: what the scheduler's own dry run said.")] = None
