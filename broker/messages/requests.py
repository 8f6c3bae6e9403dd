"""What producers send."""

from typing import Annotated, Literal, get_args

from msgspec import Meta

from broker.messages.fields import Count, Index, JobId, Key, Labels, Line, Name, ShortText, Strict, Time, doc
from broker.messages.job import MAX_TASKS, Changes, Job
from broker.messages.states import State

MAX_REQUEST_BYTES = 12 * 1024**2
TOO_LARGE = "the request is over the limit of 12 MiB; put large inputs in a store"
MAX_LOG_BYTES = 1024**2
MAX_FETCH_BYTES = 4 * 1024**2
MAX_PAGE = 1000
# A signal may also be given by number. These numbers are the same on every common Linux architecture.
SIGNALS = {
    "HUP": 1, "INT": 2, "QUIT": 3, "KILL": 9, "USR1": 10, "USR2": 12, "ALRM": 14, "TERM": 15,
    "CONT": 18, "STOP": 19,
}  # fmt: skip

Limit = Annotated[int, Meta(ge=1, le=MAX_PAGE)]
Cursor = Annotated[str, Meta(max_length=64)]
Action = Literal["cancel", "hold", "release", "rerun"]


class Base(Strict, tag_field="type"):
    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class Submit(Base, kw_only=True, tag="submit"):
    """Run a job. Sending it again returns the same job; another job under the same id is a `conflict`."""

    job_id: Annotated[JobId, doc("The producer's id for the job, unique per tenant.")]
    job: Annotated[Job, doc("What to run.")]


class ControlBase(Base, kw_only=True):
    request_id: Annotated[Key | None, doc("Makes a repeat of this request harmless: it is ignored.")] = None
    if_seq: Annotated[Count | None, doc("Act only if this is still the job's `seq`.")] = None


class Cancel(ControlBase, kw_only=True, tag="cancel"):
    """End a job, some tasks of an array, or every unfinished job with some labels."""

    job_id: Annotated[JobId | None, doc("The job.")] = None
    indexes: Annotated[
        Annotated[list[Index], Meta(min_length=1, max_length=MAX_TASKS)] | None,
        doc("Only these tasks of the array."),
    ] = None
    labels: Annotated[Labels, doc("Instead of `job_id`: every unfinished job with all these labels.")] = {}

    def __post_init__(self) -> None:
        if (self.job_id is None) == (not self.labels):
            raise ValueError("a cancel needs either `job_id` or `labels`")
        if self.labels and (self.indexes or self.if_seq):
            raise ValueError("`indexes` and `if_seq` need a `job_id`")


class Hold(ControlBase, kw_only=True, tag="hold"):
    """Keep a job from starting."""

    job_id: Annotated[JobId, doc("The job.")]


class Release(ControlBase, kw_only=True, tag="release"):
    """Let a held job start."""

    job_id: Annotated[JobId, doc("The job.")]


class Signal(ControlBase, kw_only=True, tag="signal"):
    """Send a signal to a running script, at most once."""

    job_id: Annotated[JobId, doc("The job. For an array, every running task gets the signal.")]
    signal: Annotated[Key, doc(f"One of {', '.join(SIGNALS)}.")]

    def __post_init__(self) -> None:
        name = self.signal.strip().upper().removeprefix("SIG")
        name = next((known for known, number in SIGNALS.items() if str(number) == name), name)
        if name not in SIGNALS:
            raise ValueError(f"`signal` must be one of {', '.join(SIGNALS)}, but is {self.signal!r}")
        self.signal = name


class Update(ControlBase, kw_only=True, tag="update"):
    """Change a job's cluster, queue, QOS or resources. Once it is submitted, the scheduler decides."""

    job_id: Annotated[JobId, doc("The job.")]
    changes: Annotated[Changes, doc("What to change.")]

    def __post_init__(self) -> None:
        if not self.changes.named():
            raise ValueError("`changes` is empty")


class Rerun(Base, kw_only=True, tag="rerun"):
    """Make new jobs from finished ones that did not complete, and from those cancelled because of them."""

    job_id: Annotated[JobId | None, doc("The job.")] = None
    labels: Annotated[Labels, doc("Instead of `job_id`: every such job with all these labels.")] = {}
    changes: Annotated[Changes | None, doc("What to change in those jobs, but not in their descendants.")] = (
        None
    )
    force: Annotated[bool, doc("Rerun the named job even if it is `lost`, and so may still run.")] = False
    request_id: Annotated[Key | None, doc("Makes a repeat harmless: it gets the same jobs.")] = None

    def __post_init__(self) -> None:
        if (self.job_id is None) == (not self.labels):
            raise ValueError("a rerun needs either `job_id` or `labels`")
        if self.force and self.labels:
            raise ValueError("`force` needs a `job_id`")


class Get(Base, kw_only=True, tag="get"):
    """Ask for a job, or for one task of an array."""

    job_id: Annotated[JobId, doc("The job.")]
    index: Annotated[Index | None, doc("The task.")] = None
    request: Annotated[bool, doc("Also return the job as it was submitted, without `env` values.")] = False


class Filter(Strict, kw_only=True):
    """Which jobs are meant. A job must pass every filter that is given."""

    states: Annotated[list[State], Meta(max_length=32), doc("Only jobs in one of these states.")] = []
    cluster: Annotated[Name | None, doc("Only jobs on this cluster.")] = None
    labels: Annotated[Labels, doc("Only jobs with all these labels.")] = {}
    name: Annotated[ShortText | None, doc("Only jobs with this name, or this id if they have no name.")] = (
        None
    )
    native_id: Annotated[
        Key | None, doc("Only jobs with this id in a scheduler. `7` finds `7.server` too.")
    ] = None
    job_ids: Annotated[
        Annotated[list[JobId], Meta(max_length=MAX_PAGE)] | None, doc("Only the jobs with these ids.")
    ] = None
    since: Annotated[Time | None, doc("Only jobs accepted at or after this time.")] = None
    until: Annotated[Time | None, doc("Only jobs accepted before this time.")] = None
    ended_since: Annotated[Time | None, doc("Only jobs that ended at or after this time.")] = None
    ended_until: Annotated[Time | None, doc("Only jobs that ended before this time.")] = None

    @property
    def by_end(self) -> bool:
        return bool(self.ended_since or self.ended_until)


class List(Filter, Base, kw_only=True, tag="list"):
    """Ask for the tenant's jobs, newest first: by their end if that is filtered on, or else by acceptance."""

    limit: Annotated[Limit, doc("The most jobs in one reply.")] = 100
    cursor: Annotated[Cursor | None, doc("The last reply's `next_cursor`.")] = None


class CountJobs(Base, kw_only=True, tag="count"):
    """Ask how many jobs pass a filter, or how many a `bulk` request would act on."""

    filter: Annotated[Filter, doc("The filters of `list`.")]
    action: Annotated[Action | None, doc("Count only the jobs that this action applies to.")] = None


class Bulk(Base, kw_only=True, tag="bulk"):
    """Cancel, hold, release or rerun the jobs that pass a filter, up to 1,000 with each request."""

    action: Annotated[Action, doc("What to do. Jobs that it does not apply to are left out.")]
    filter: Annotated[Filter, doc("The filters of `list`. An empty one lets every job pass.")]
    changes: Annotated[Changes | None, doc("For a rerun: what to change in the jobs.")] = None
    cursor: Annotated[Key | None, doc("The last reply's `next_cursor`.")] = None
    request_id: Annotated[Key | None, doc("Makes a repeat harmless. All the pieces may share one.")] = None

    def __post_init__(self) -> None:
        if self.changes and self.action != "rerun":
            raise ValueError("`changes` goes only with a rerun")


class History(Base, kw_only=True, tag="history"):
    """Ask for past events, oldest first: one job's, or all the tenant's."""

    job_id: Annotated[JobId | None, doc("Only this job's changes of state, and its tasks'.")] = None
    since: Annotated[Time | None, doc("Only events at or after this time.")] = None
    limit: Annotated[Limit, doc("The most events in one reply.")] = 1000
    cursor: Annotated[Cursor | None, doc("The last reply's `next_cursor`.")] = None


class SumUsage(Base, kw_only=True, tag="usage"):
    """Ask what the tenant's finished jobs consumed."""

    group_by: Annotated[
        list[Key],
        Meta(max_length=8),
        doc("Any of `tenant`, `cluster`, `account`, `day` (UTC) and `label:<key>`."),
    ] = []
    cluster: Annotated[Name | None, doc("Only jobs on this cluster.")] = None
    account: Annotated[Key | None, doc("Only jobs charged to this account.")] = None
    labels: Annotated[Labels, doc("Only jobs with all these labels.")] = {}
    since: Annotated[Time | None, doc("Only jobs that ended at or after this time.")] = None
    until: Annotated[Time | None, doc("Only jobs that ended before this time.")] = None

    def __post_init__(self) -> None:
        for group in self.group_by:
            if group not in ("tenant", "cluster", "account", "day") and not group.startswith("label:"):
                raise ValueError(
                    f"`group_by` takes tenant, cluster, account, day and label:<key>, not {group!r}"
                )


class Logs(Base, kw_only=True, tag="logs"):
    """Ask for a piece of a job's output, while it runs or after."""

    job_id: Annotated[JobId, doc("The job.")]
    index: Annotated[Index | None, doc("The task, for an array.")] = None
    attempt: Annotated[Count | None, doc("The attempt whose output to read. Default: the latest.")] = None
    stream: Annotated[Literal["stdout", "stderr"], doc("Which output.")] = "stdout"
    offset: Annotated[int, Meta(ge=0, le=2**53), doc("Where to start, in bytes.")] = 0
    lines: Annotated[Count | None, doc("Instead of `offset`: the last so many lines.")] = None
    max_bytes: Annotated[int, Meta(ge=4, le=MAX_LOG_BYTES), doc("The most bytes in one reply.")] = 256 * 1024

    def __post_init__(self) -> None:
        if self.lines and self.offset:
            raise ValueError("give `offset` or `lines`, not both")


class Fetch(Base, kw_only=True, tag="fetch"):
    """Ask for the content of a finished job's stored outputs, a bounded piece at a time."""

    job_id: Annotated[JobId, doc("The job.")]
    path: Annotated[Line | None, doc("Only this file or folder, by its path in the working directory.")] = (
        None
    )
    max_bytes: Annotated[
        int, Meta(ge=1, le=MAX_FETCH_BYTES), doc("The most bytes of content in one reply.")
    ] = 1024**2
    cursor: Annotated[Cursor | None, doc("The last reply's `next_cursor`.")] = None


class ListClusters(Base, kw_only=True, tag="clusters"):
    """Ask for the clusters that the tenant may use, with their health, load and queues."""


class ListNodes(Base, kw_only=True, tag="nodes"):
    """Ask for a cluster's nodes."""

    cluster: Annotated[Name, doc("The cluster.")]


class Explain(Base, kw_only=True, tag="explain"):
    """Ask where a job could start, or why a submitted one waits."""

    job: Annotated[Job | None, doc("A job that has not been submitted.")] = None
    job_id: Annotated[JobId | None, doc("Instead of `job`: a submitted job.")] = None
    confirm: Annotated[bool, doc("Also try the scheduler's own dry run.")] = False

    def __post_init__(self) -> None:
        if (self.job is None) == (self.job_id is None):
            raise ValueError("an explain needs either `job` or `job_id`")


class ListTenants(Base, kw_only=True, tag="tenants"):
    """Ask for the tenant's budget, whether it is paused, and how many jobs it has. Or for every tenant's."""


class Drain(Base, kw_only=True, tag="drain"):
    """For operators: stop submitting to a cluster, and go on following the jobs that it has."""

    cluster: Annotated[Name, doc("The cluster.")]
    reason: Annotated[Line | None, doc("Why. Users see it in `explain` and in their jobs' messages.")] = None
    move: Annotated[bool, doc("Move the jobs that have not started, and named no cluster, elsewhere.")] = (
        False
    )
    request_id: Annotated[Key | None, doc("Makes a repeat of this request harmless: it is ignored.")] = None


class Pause(Base, kw_only=True, tag="pause"):
    """For operators: stop submitting a tenant's jobs, and go on following those that were submitted."""

    tenant: Annotated[Name, doc("The tenant.")]
    reason: Annotated[Line | None, doc("Why. Users see it in `explain` and in their jobs' messages.")] = None
    request_id: Annotated[Key | None, doc("Makes a repeat of this request harmless: it is ignored.")] = None


class Resume(Base, kw_only=True, tag="resume"):
    """For operators: undo a `drain` or a `pause`."""

    cluster: Annotated[Name | None, doc("The drained cluster.")] = None
    tenant: Annotated[Name | None, doc("The paused tenant.")] = None
    request_id: Annotated[Key | None, doc("Makes a repeat of this request harmless: it is ignored.")] = None

    def __post_init__(self) -> None:
        if (self.cluster is None) == (self.tenant is None):
            raise ValueError("a resume needs either `cluster` or `tenant`")


class ReadAudit(Base, kw_only=True, tag="audit"):
    """For operators: ask who has sent which control requests, newest first."""

    user: Annotated[Line | None, doc("Only those from this sender.")] = None
    request: Annotated[Key | None, doc("Only those of this type.")] = None
    job_id: Annotated[JobId | None, doc("Only those that named this job, or acted on it in bulk.")] = None
    since: Annotated[Time | None, doc("Only those at or after this time.")] = None
    until: Annotated[Time | None, doc("Only those before this time.")] = None
    limit: Annotated[Limit, doc("The most entries in one reply.")] = 100
    cursor: Annotated[Cursor | None, doc("The last reply's `next_cursor`.")] = None


Control = Cancel | Hold | Release | Signal | Update
Maintenance = Drain | Pause | Resume
# These change something without being a submit. They take a `request_id`, and are kept in the audit trail.
Audited = Rerun | Control | Bulk | Maintenance
AUDITED_TYPES = {kind.__struct_config__.tag for kind in get_args(Audited)}
Query = (
    Get | List | History | SumUsage | Logs | Fetch | ListClusters | ListNodes | Explain
    | CountJobs | ListTenants | ReadAudit
)  # fmt: skip
Request = Submit | Audited | Query
