"""What OpenPBS's states, substates and exit statuses mean."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache

from broker.executors.pbs_family import attributes
from broker.executors.pbs_family.attributes import Attributes, integer
from broker.jobs.evidence import SchedulerRow, SchedulerState
from broker.messages import index_ranges
from broker.messages.job import MAX_TASKS
from broker.messages.records import Record
from broker.messages.states import Reason

_OVER = ("F", "X")
_DELETED = "91"
_NODE_LOST = (Reason.NODE_FAILURE, "a node of the job failed or was restarted")
_ENDINGS: attributes.Endings = {
    **dict.fromkeys((-4, -5, -6, -14, -20), _NODE_LOST),
    -11: (Reason.PREEMPTED, "the job was stopped to be run again, and was not"),
    -12: (Reason.PREEMPTED, "the job was checkpointed and killed"),
    **dict.fromkeys((-18, -19), (Reason.SIGNAL, "a site's hook ended the job")),
    **dict.fromkeys((-24, -25), (Reason.SIGNAL, "the job used more CPUs than it asked for")),
    -26: (Reason.OUT_OF_MEMORY, "the job exceeded its vmem"),
    -27: (Reason.OUT_OF_MEMORY, "the job exceeded its mem"),
    -28: (Reason.TIME_LIMIT, "the job exceeded its cput"),
    -29: (Reason.TIME_LIMIT, "the job exceeded its walltime"),
}


def scheduler_rows(
    jobs: Mapping[str, Attributes], prefix: str, known: Collection[str]
) -> Iterator[SchedulerRow]:
    """Those of `jobs` whose tag starts with `prefix`, and those whose id is known, whatever they carry."""
    tags: dict[str, str | None] = {}
    for name, job in jobs.items():
        target = attributes.target(name)
        whole = jobs.get(target.native_id, job)
        if target.native_id not in tags:
            arguments = whole.get("Submit_arguments") if target.native_id in known else None
            tags[target.native_id] = attributes.tag(whole, arguments)
        tag = tags[target.native_id]
        if target.native_id not in known and not (tag and tag.startswith(prefix)):
            continue
        attributes.check(name, job, _PARSERS)
        row = SchedulerRow(native_id=target.native_id, tag=tag, state=SchedulerState.BUSY)
        if target.index is not None:
            row.indexes = (target.index,)
            yield _job(row, job) if "array_index" in job else _bare_task(row, job, whole)
        elif "[]" not in name or job.get("job_state") == "M":
            yield _job(row, job)
        else:
            yield from _waiting_tasks(row, job)


def _job(row: SchedulerRow, job: Attributes) -> SchedulerRow:
    row.record = _record(job)
    if job.get("job_state") not in _OVER:
        row.state = attributes.live(job)
        if row.state is SchedulerState.HELD:
            row.message = job.get("comment")
            if "s" in job.get("Hold_Types", "") and "too many failed attempts" in job.get("comment", ""):
                row.state, row.reason = SchedulerState.STUCK, Reason.LAUNCH_FAILURE
        return row
    row.message, row.usage = job.get("comment"), attributes.usage(job, row.record)
    status = integer(job.get("Exit_status"))
    if job.get("substate") == _DELETED:
        row.state = SchedulerState.CANCELLED
    elif status is not None:
        attributes.end(row, status, _ENDINGS)
    elif "stime" in job or "Exit_status" in job:
        row.state = SchedulerState.ENDED
    # The job never started, although its substate may be that of success.
    elif "after" in job.get("depend", ""):
        row.state, row.reason = SchedulerState.ENDED, Reason.DEPENDENCY
        row.message = f"PBS removed the job, since {job['depend']} can never be met"
    else:
        row.state, row.reason = SchedulerState.ENDED, Reason.LAUNCH_FAILURE
        row.message = row.message or "PBS ended the job without starting it"
    return row


def _waiting_tasks(row: SchedulerRow, array: Attributes) -> Iterator[SchedulerRow]:
    """An array's own record stands for its queued tasks alone: its exit status says nothing reliable."""
    remaining = array.get("array_indices_remaining", "")
    if remaining == "-" or array.get("job_state") in _OVER:
        return
    row.indexes = _indexes(remaining)
    if row.indexes is None:
        yield row
        return
    if array.get("job_state") == "B":
        array = {**array, "job_state": "Q", "comment": "waiting behind other tasks of the array"}
    yield _job(row, array)


def _bare_task(row: SchedulerRow, task: Attributes, array: Attributes) -> SchedulerRow:
    """A task of which the server has no record, and for which it prints the array's attributes."""
    if row.tag is None:
        # The submit time shows whether the row belongs to our job.
        row.record = Record(submitted_at=_time(array.get("ctime")))
    if task.get("job_state") not in _OVER:
        return row
    if array.get("job_state") in _OVER and "stime" not in array:
        return _job(row, {name: value for name, value in array.items() if name != "Exit_status"})
    # Either the task was deleted while it was queued, or it ran and its record is gone, because the server
    # keeps no history or the array was deleted.
    row.state, row.unless_started, row.message = (
        SchedulerState.CANCELLED,
        True,
        "the task was deleted before it started",
    )
    return row


def _indexes(text: str) -> Sequence[int] | None:
    return index_ranges.expand(text, MAX_TASKS)


@lru_cache(maxsize=1 << 16)
def _time(text: str | None) -> datetime | None:
    """The query runs with TZ=UTC0."""
    try:
        return datetime.strptime(text, "%a %b %d %H:%M:%S %Y").replace(tzinfo=UTC) if text else None
    except ValueError:
        return None


_PARSERS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(("Exit_status", "substate", "run_count"), integer),
    **dict.fromkeys(("ctime", "etime", "stime", "obittime"), _time),
    "array_indices_remaining": lambda text: text == "-" or _indexes(text),
}


def _record(job: Attributes) -> Record:
    record = attributes.record(
        job,
        submitted=_time(job.get("ctime")),
        eligible=_time(job.get("etime")),
        started=_time(job.get("stime")),
        ended=_time(job.get("obittime")) if job.get("job_state") in _OVER else None,
        starts=integer(job.get("run_count")),
    )
    record.cpus = integer(job.get("Resource_List.ncpus"))
    record.gpus = integer(job.get("Resource_List.ngpus"))
    if not record.started_at:
        record.expected_start = _time(job.get("estimated.start_time"))
    return record
