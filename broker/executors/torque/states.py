"""What Torque's states and exit statuses mean."""

from collections.abc import Collection, Iterable, Iterator
from datetime import UTC, datetime

from broker.executors import unreadable
from broker.executors.interface import SchedulerError
from broker.executors.pbs_family import attributes
from broker.executors.pbs_family.attributes import Attributes, integer
from broker.executors.torque import nodes, qstat
from broker.jobs.evidence import SchedulerRow, SchedulerState
from broker.messages.records import Record
from broker.messages.states import Reason

# The login shell above the script died of SIGTERM. That is all that a qdel leaves behind.
_DELETED = 271
_PARSERS = dict.fromkeys(("exit_status", "start_count", "ctime", "etime", "start_time", "comp_time"), integer)
_ENDINGS: attributes.Endings = {
    **dict.fromkeys((-4, -5, -6), (Reason.NODE_FAILURE, "a node of the job failed or was restarted")),
    -10: (Reason.OUT_OF_MEMORY, "the job exceeded its memory limit"),
    -11: (Reason.TIME_LIMIT, "the job exceeded its walltime"),
    -12: (Reason.TIME_LIMIT, "the job exceeded its cput"),
}


def scheduler_rows(records: Iterable[str], prefix: str, known: Collection[str]) -> Iterator[SchedulerRow]:
    """Those of `records` whose tag starts with `prefix`, and those whose id is known, whatever they carry."""
    for record in records:
        job = qstat.attributes(record)
        name = job.get("Job_Id", "")
        target = attributes.target(name)
        tag = attributes.tag(job, job.get("submit_args") if target.native_id in known else None)
        if not name:
            unreadable.report_fields("qstat", job, "Job_Id")
            if "Output_Path" not in job:
                # If the row were left out and it is one of ours, that job would seem to have left the queue.
                raise SchedulerError("qstat printed a job without an id")
        if target.native_id not in known and not (tag and tag.startswith(prefix)):
            continue
        attributes.check(name, job, _PARSERS)
        indexes = None if target.index is None else (target.index,)
        row = SchedulerRow(native_id=target.native_id, tag=tag, state=SchedulerState.BUSY, indexes=indexes)
        # An array shows as itself only until its tasks are made, and its state is then not theirs.
        yield row if indexes is None and "[]" in target.native_id else _job(row, job)


def _job(row: SchedulerRow, job: Attributes) -> SchedulerRow:
    row.record = _record(job)
    if job.get("job_state") != "C":
        row.state = attributes.live(job)
        return row
    status, comment = integer(job.get("exit_status")), job.get("comment", "")
    row.usage = attributes.usage(job, row.record)
    if "result of dependency" in comment:
        row.state, row.reason, row.message = SchedulerState.ENDED, Reason.DEPENDENCY, comment
    elif status is None and job.get("exit_status"):
        # The status cannot be read, so only the job's own record can say how it ended.
        row.state = SchedulerState.ENDED
    elif status is None or status == _DELETED or _deleted_after_rerun(job):
        row.state, row.message = SchedulerState.CANCELLED, "the job was deleted"
    else:
        attributes.end(row, status, _ENDINGS)
    return row


def _deleted_after_rerun(job: Attributes) -> bool:
    """A job that is deleted while it waits to run again keeps the status of its last attempt."""
    return "exec_host" not in job and integer(job.get("exit_status")) == 0


def _time(text: str | None) -> datetime | None:
    seconds = integer(text)
    return datetime.fromtimestamp(seconds, UTC) if seconds and 0 < seconds < 2**36 else None


def _record(job: Attributes) -> Record:
    record = attributes.record(
        job,
        submitted=_time(job.get("ctime")),
        eligible=_time(job.get("etime")),
        started=_time(job.get("start_time")),
        ended=_time(job.get("comp_time")) if job.get("job_state") == "C" else None,
        starts=integer(job.get("start_count")),
    )
    record.qos = job.get("Resource_List.qos")
    if asked := job.get("Resource_List.nodes"):
        record.cpus, record.gpus = nodes.total(asked, "ppn", 1), nodes.total(asked, "gpus", 0) or None
        record.node_count = record.node_count or sum(part.count for part in nodes.parse(asked))
    else:
        record.cpus = integer(job.get("Resource_List.procs") or job.get("Resource_List.ncpus"))
    if record.nodes:
        record.cpus = _slots(job["exec_host"]) or record.cpus
    if not record.memory_bytes and record.cpus and (each := attributes.size(job.get("Resource_List.pmem"))):
        record.memory_bytes = each * record.cpus
    return record


def _slots(exec_host: str) -> int:
    """`cn02/0-3,6+cn01/0` is six."""
    count = 0
    for host in exec_host.split("+"):
        for span in host.partition("/")[2].split(","):
            first, last = integer(span.partition("-")[0]), integer(span.rpartition("-")[2])
            count += 0 if first is None or last is None else last - first + 1
    return count
