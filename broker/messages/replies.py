"""What the broker answers."""

from typing import Annotated, Any

from broker.messages.events import JobStateFields
from broker.messages.fields import Open, Time, doc
from broker.messages.inventory import ClusterInfo, Node, Verdict
from broker.messages.job import Resources
from broker.messages.operations import AuditEntry, JobRefusal, TenantInfo
from broker.messages.records import Record, Usage
from broker.messages.states import State


class Base(Open, tag_field="type"):
    pass


class AttemptStatus(Open, kw_only=True):
    """One attempt of a job or a task."""

    attempt: Annotated[int, doc("Its number. If the scheduler requeued it, it has the next numbers too.")]
    cluster: Annotated[str | None, doc("Where it was submitted.")] = None
    native_id: Annotated[str | None, doc("The scheduler's id for it.")] = None
    resources: Annotated[Resources | None, doc("What it asked for, apart from directives.")] = None
    state: Annotated[State, doc("How it ended, or where it stands.")]
    exit_code: Annotated[int | None, doc("The script's exit code.")] = None
    signal: Annotated[int | None, doc("The signal that ended the script.")] = None
    reason: Annotated[str | None, doc("Why it did not complete.")] = None
    message: Annotated[str | None, doc("Details for people.")] = None
    record: Annotated[Record | None, doc("What the scheduler knew of it.")] = None
    usage: Annotated[Usage | None, doc("What it consumed.")] = None


class JobStatus(JobStateFields, kw_only=True, tag="job"):
    """A job, or one task of an array, as it stands now."""

    index: Annotated[int | None, doc("The task's index, if a task was asked for.")] = None
    name: Annotated[str | None, doc("The job's name.")] = None
    pool: Annotated[
        str | None, doc("The job's pool. Once the job has started, `native_id` is the pool's allocation.")
    ] = None
    accepted_at: Annotated[Time, doc("When the broker accepted the job.")]
    cancel_requested: Annotated[bool, doc("Whether a cancel is under way or done.")] = False
    workdir: Annotated[str | None, doc("The working directory on the cluster.")] = None
    stdout: Annotated[str | None, doc("The file that takes standard output.")] = None
    stderr: Annotated[str | None, doc("The file that takes standard error.")] = None
    stderr_tail: Annotated[str | None, doc("The last lines of a failed job's standard error.")] = None
    record: Annotated[Record | None, doc("What the scheduler knows.")] = None
    attempts: Annotated[list[AttemptStatus], doc("For a job with `retry`: its attempts, oldest first.")] = []
    rerun_of: Annotated[str | None, doc("The job that this one is a rerun of.")] = None
    rerun_as: Annotated[str | None, doc("The job that a `rerun` has made from this one.")] = None
    request: Annotated[
        dict[str, Any] | None, doc("If asked for: the job as submitted, with null for each value in `env`.")
    ] = None


class Jobs(Base, kw_only=True, tag="jobs"):
    """A page of jobs."""

    jobs: Annotated[list[JobStatus], doc("The jobs, newest first.")]
    next_cursor: Annotated[str | None, doc("Asks for the next page; absent on the last.")] = None
    matched: Annotated[int | None, doc("For a rerun, or a cancel by label: how many jobs in all.")] = None


class Events(Base, kw_only=True, tag="events"):
    """A page of past events."""

    events: Annotated[list[dict[str, object]], doc("The events as they were published, oldest first.")]
    next_cursor: Annotated[str | None, doc("Asks for the next page; absent on the last.")] = None


class UsageRow(Open, kw_only=True):
    """What one group of jobs consumed."""

    group: Annotated[dict[str, str | None], doc("The group's value for each of `group_by`.")]
    jobs: Annotated[int, doc("How many jobs were measured.")]
    core_hours: Annotated[float | None, doc("Allocated CPUs times elapsed time.")] = None
    gpu_hours: Annotated[float | None, doc("Allocated GPUs times elapsed time.")] = None
    cpu_efficiency: Annotated[float | None, doc("CPU time used, as a share of that allocated.")] = None
    memory_efficiency: Annotated[float | None, doc("Peak memory, as a share of that allocated.")] = None


class PoolUsage(Open, kw_only=True):
    """What the finished allocations of one pool held, and how much of that no job used."""

    cluster: Annotated[str, doc("The cluster's name.")]
    pool: Annotated[str, doc("The pool's name.")]
    allocations: Annotated[int, doc("How many allocations ran.")]
    core_hours: Annotated[float, doc("Their CPUs times their elapsed time.")]
    idle_core_hours: Annotated[float, doc("The part of `core_hours` that no job had.")]
    idle_gpu_hours: Annotated[float | None, doc("The same for GPUs.")] = None


class UsageReport(Base, kw_only=True, tag="usage"):
    """What finished jobs consumed."""

    rows: Annotated[list[UsageRow], doc("One row per group.")]
    pools: Annotated[
        list[PoolUsage], doc("The pools of the tenant's logins. With `labels` they are left out.")
    ] = []


class Log(Base, kw_only=True, tag="log"):
    """A piece of a job's output."""

    text: Annotated[str, doc("The piece. It never ends inside a character; other bytes become U+FFFD.")]
    base64: Annotated[str | None, doc("The exact bytes, when they are not UTF-8.")] = None
    offset: Annotated[int, doc("Where the piece starts, in bytes.")]
    next_offset: Annotated[int, doc("The `offset` that asks for what follows.")]
    size: Annotated[int, doc("The file's size so far.")]
    end: Annotated[bool, doc("Whether nothing follows: the job, or the `attempt` asked for, has ended.")]
    attempt: Annotated[int, doc("The attempt that wrote it. Each attempt has a file of its own.")] = 1


class FilePiece(Open, kw_only=True):
    """Part of one output, or all of it. A file's pieces come in order, and an empty file has one."""

    path: Annotated[str, doc("The file's path in the job's working directory.")]
    size: Annotated[int, doc("The whole file's size in bytes.")]
    offset: Annotated[int, doc("Where the piece starts, in bytes.")]
    base64: Annotated[str, doc("The piece's bytes.")]


class Files(Base, kw_only=True, tag="files"):
    """A page of the content of a job's outputs."""

    count: Annotated[int, doc("How many files all the pages have.")]
    size: Annotated[int, doc("Their total size in bytes.")]
    pieces: Annotated[list[FilePiece], doc("The pieces, in the order of their paths.")]
    next_cursor: Annotated[str | None, doc("Asks for the next page; absent on the last.")] = None


class Clusters(Base, kw_only=True, tag="clusters"):
    """The clusters that the tenant may use."""

    clusters: Annotated[list[ClusterInfo], doc("The clusters, by name.")]


class Nodes(Base, kw_only=True, tag="nodes"):
    """A cluster's nodes, from its last complete listing."""

    cluster: Annotated[str, doc("The cluster's name.")]
    nodes: Annotated[list[Node], doc("The nodes.")]
    age_seconds: Annotated[float, doc("How old the listing is.")]


class Explanation(Base, kw_only=True, tag="explanation"):
    """Where a job could start, or why it waits."""

    clusters: Annotated[list[Verdict], doc("A verdict for each cluster in question.")]
    message: Annotated[str | None, doc("For a submitted job: why it waits.")] = None


class JobCount(Base, kw_only=True, tag="count"):
    """How many jobs pass a filter."""

    matched: Annotated[int, doc("How many there are.")]
    states: Annotated[dict[str, int], doc("How many of them are in each state.")] = {}
    until: Annotated[Time, doc("As a filter's `until`, this leaves out the jobs that came after the count.")]


class BulkResult(Base, kw_only=True, tag="bulk"):
    """What one piece of a `bulk` request has recorded."""

    done: Annotated[int, doc("How many jobs it acted on. For a rerun, how many it made, with descendants.")]
    skipped: Annotated[int, doc("How many passed the filter, but could not take the action.")]
    refusals: Annotated[list[JobRefusal], doc("Why, for up to 100 of those.")] = []
    next_cursor: Annotated[str | None, doc("Asks for the next piece; absent on the last.")] = None


class Tenants(Base, kw_only=True, tag="tenants"):
    """The caller's tenant, or all tenants."""

    tenants: Annotated[list[TenantInfo], doc("The tenants, by name.")]


class Audit(Base, kw_only=True, tag="audit"):
    """A page of the audit trail."""

    entries: Annotated[list[AuditEntry], doc("The entries, newest first.")]
    next_cursor: Annotated[str | None, doc("Asks for the next page; absent on the last.")] = None


class Error(Base, kw_only=True, tag="error"):
    """The request was not carried out."""

    code: Annotated[
        str,
        doc(
            "`invalid`, `not_found`, `conflict`, `forbidden`, `unsupported` or `unavailable`, and over HTTP "
            "`unauthenticated`. More may come."
        ),
    ]
    message: Annotated[str, doc("The cause, naming the field where there is one.")]


Reply = (
    JobStatus | Jobs | Events | UsageReport | Log | Files | Clusters | Nodes | Explanation
    | JobCount | BulkResult | Tenants | Audit | Error
)  # fmt: skip
