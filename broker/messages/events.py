"""What the broker announces on the events exchange."""

from typing import Annotated, Any

from broker.messages.fields import Open, Time, doc
from broker.messages.files import Collected
from broker.messages.inventory import Health, NodeState
from broker.messages.job import Changes, Resources
from broker.messages.operations import Resource
from broker.messages.records import Usage
from broker.messages.states import State

MAX_RESULT_BYTES = 64 * 1024


class AboutJob(Open, kw_only=True, tag_field="type"):
    """The fields that every event about a job has."""

    tenant: Annotated[str, doc("The job's tenant.")]
    job_id: Annotated[str, doc("The producer's id for the job.")]
    time: Annotated[Time, doc("When the broker recorded this.")]
    cluster: Annotated[str | None, doc("The job's cluster, once it has one.")] = None
    native_id: Annotated[str | None, doc("The scheduler's id for the job, once it has one.")] = None
    labels: Annotated[dict[str, str], doc("The job's labels.")]


class StateFields(AboutJob, kw_only=True):
    """The fields that describe the current state of a job or of a task."""

    seq: Annotated[int, doc("The number of this change: from 1, with no gaps. Drop any that you have seen.")]
    state: Annotated[State, doc("The state entered.")]
    previous: Annotated[State | None, doc("The state left.")] = None
    attempt: Annotated[int, doc("It starts at 1, and goes up with each retry and each requeue.")]
    exit_code: Annotated[int | None, doc("The script's exit code; 128 + n if signal n ended it.")] = None
    signal: Annotated[int | None, doc("The signal that ended the script.")] = None
    reason: Annotated[
        str | None,
        doc(
            "Why it did not complete: `exit_code`, `signal`, `time_limit`, `out_of_memory`, `node_failure`, "
            "`preempted`, `launch_failure`, `dependency`, `staging` or `missing_output`. The set may grow."
        ),
    ] = None
    message: Annotated[str | None, doc("Details for people, in the scheduler's words if it gave any.")] = None
    raised: Annotated[
        Resources | None, doc("While it waits for a retry: the resource that the retry gets more of.")
    ] = None
    usage: Annotated[Usage | None, doc("What it consumed, once accounting has reported it.")] = None
    result: Annotated[
        Any, doc("In a final state: the JSON value that the script wrote to `$HPC_RESULT`.")
    ] = None
    result_error: Annotated[str | None, doc("Why what the script wrote there is not in `result`.")] = None


class JobStateFields(StateFields, kw_only=True):
    """The fields that a `job.state` event and a `job` reply have in common."""

    placement: Annotated[str | None, doc("Why the broker chose this cluster, if it chose.")] = None
    tasks: Annotated[dict[str, int] | None, doc("How many of an array's tasks are in each state.")] = None
    outputs: Annotated[Collected | None, doc("What was stored when the job ended.")] = None


class JobState(JobStateFields, kw_only=True, tag="job.state"):
    """A job changed state."""


class TaskState(StateFields, kw_only=True, tag="task.state"):
    """A task of an array changed state. Each task has its own `seq`."""

    index: Annotated[int, doc("The task's index.")]


class JobUsage(AboutJob, kw_only=True, tag="job.usage"):
    """Accounting has reported what a finished job consumed."""

    usage: Annotated[Usage, doc("What it consumed.")]


class JobUpdated(AboutJob, kw_only=True, tag="job.updated"):
    """An `update` took effect."""

    changes: Annotated[Changes, doc("What changed.")]
    request_id: Annotated[str | None, doc("The request's `request_id`.")] = None


class JobStuck(AboutJob, kw_only=True, tag="job.stuck"):
    """A queued job cannot start as its cluster is set up. It stays queued: update or cancel it."""

    message: Annotated[str, doc("Why it cannot start.")]


class Refused(Open, kw_only=True, tag_field="type", tag="refused"):
    """A submit or control request was not carried out, or with the code `uncertain`, may not have been."""

    tenant: Annotated[str, doc("The tenant that it was sent for.")]
    time: Annotated[Time, doc("When it was refused.")]
    request: Annotated[str, doc("The request's type.")]
    job_id: Annotated[str | None, doc("The job that it named, if that could be read.")] = None
    request_id: Annotated[str | None, doc("The request's `request_id`.")] = None
    correlation_id: Annotated[str | None, doc("The request's AMQP `correlation_id`.")] = None
    code: Annotated[
        str, doc("As in an `error` reply, or `uncertain`: it may have taken effect, with the answer lost.")
    ]
    message: Annotated[str, doc("The cause; in the scheduler's words if it was the scheduler that refused.")]


class TenantPaused(Open, kw_only=True, tag_field="type", tag="tenant.pause"):
    """An operator has paused the tenant, changed the reason, or resumed it."""

    tenant: Annotated[str, doc("The tenant.")]
    time: Annotated[Time, doc("When it was recorded.")]
    paused: Annotated[bool, doc("Whether its jobs now wait in the broker.")]
    reason: Annotated[str | None, doc("The operator's reason.")] = None


class BudgetAlert(Open, kw_only=True, tag_field="type", tag="tenant.budget"):
    """The tenant has reached 80% or 100% of a budget. Each is announced once in a period."""

    tenant: Annotated[str, doc("The tenant.")]
    time: Annotated[Time, doc("When it was noticed.")]
    resource: Annotated[Resource, doc("Which part of the budget.")]
    percent: Annotated[int, doc("80, or 100 once nothing is left or too little for a job that now waits.")]
    limit: Annotated[float, doc("The budget for one period, in hours.")]
    used: Annotated[float, doc("What the jobs that ended in this period have used.")]
    reserved: Annotated[float, doc("What unfinished jobs have used, and may still use.")]
    until: Annotated[Time, doc("When the next period begins.")]


class ClusterDrained(Open, kw_only=True, tag_field="type", tag="cluster.drain"):
    """For operators: a cluster was drained or resumed, or its drain was changed."""

    cluster: Annotated[str, doc("The cluster's name.")]
    time: Annotated[Time, doc("When it was recorded.")]
    drained: Annotated[bool, doc("Whether its new jobs now wait in the broker.")]
    reason: Annotated[str | None, doc("The operator's reason.")] = None


class ClusterHealth(Open, kw_only=True, tag_field="type", tag="cluster.health"):
    """For operators: a site went down, needs a login or came back, or a warning began or ended."""

    cluster: Annotated[str, doc("The cluster's name.")]
    site: Annotated[str, doc("The cluster and login: `alpha`, or `physics@alpha` for a tenant's own.")]
    time: Annotated[Time, doc("When it was noticed.")]
    health: Annotated[Health, doc("Whether the broker can work there.")]
    cause: Annotated[str | None, doc("What is wrong, when it is not up.")] = None
    warning: Annotated[str | None, doc("A problem that does not stop work.")] = None


class NodeChanged(Open, kw_only=True, tag_field="type", tag="node.state"):
    """For operators: a node went down or offline, or came back."""

    cluster: Annotated[str, doc("The cluster's name.")]
    node: Annotated[str, doc("The node's name.")]
    time: Annotated[Time, doc("When it was noticed.")]
    state: Annotated[NodeState, doc("The state entered.")]
    previous: Annotated[NodeState, doc("The state left.")]
    note: Annotated[str | None, doc("The administrator's note.")] = None


TenantEvent = JobState | TaskState | JobUsage | JobUpdated | JobStuck | Refused | TenantPaused | BudgetAlert
OperatorEvent = ClusterHealth | NodeChanged | ClusterDrained
Event = TenantEvent | OperatorEvent

# In a routing key, this stands for the cluster of a job that has none, and the tenant of operators' events.
NOBODY = "_"


def routing_key(event: Event) -> str:
    match event:
        case Refused():
            return f"{event.tenant}.refused"
        case TenantPaused():
            return f"{event.tenant}.pause"
        case BudgetAlert():
            return f"{event.tenant}.budget"
        case ClusterDrained():
            return f"{NOBODY}.drain.{event.cluster}"
        case ClusterHealth():
            return f"{NOBODY}.cluster.{event.cluster}"
        case NodeChanged():
            return f"{NOBODY}.node.{event.cluster}"
        case JobState():
            topic = f"job.{event.state}"
        case TaskState():
            topic = f"task.{event.state}"
        case JobUsage():
            topic = "usage"
        case JobUpdated():
            topic = "updated"
        case JobStuck():
            topic = "stuck"
    return f"{event.tenant}.{topic}.{event.cluster or NOBODY}.{event.job_id}"
