"""What a job's attributes mean, where both schedulers agree. Names are as `qstat -f` prints them."""

import re
from collections.abc import Callable, Mapping
from datetime import datetime

from broker.executors import unreadable
from broker.executors.interface import TAG_PATTERN, Target
from broker.jobs.evidence import SchedulerRow, SchedulerState
from broker.messages.records import Measure, Record, Usage
from broker.messages.states import Reason

Attributes = Mapping[str, str]
# A negative exit status: why the scheduler ended the job, and the words for it.
Endings = Mapping[int, tuple[Reason, str]]

_TAG = rf"/({TAG_PATTERN})\.log"
_TAG_IN_PATH = re.compile(_TAG + r"(?:[.-]\d+|\.\^array_index\^)?$")
_TAG_IN_ARGUMENTS = re.compile(_TAG)
_TASK = re.compile(r"(\d+)\[(\d+)\](.*)")
_SIZE = re.compile(r"(\d{1,20})([kmgtp]?)([bw]?)", re.ASCII | re.IGNORECASE)
_CLOCK = re.compile(r"(?:(?:(\d{1,12}):)?(\d{1,12}):)?(\d{1,12})(?:\.\d*)?", re.ASCII)
_INTEGER = re.compile(r"-?\d{1,18}", re.ASCII)
_KNOWN_STATE = re.compile("[BCEFHMQRSTUWX]")
_WAITING = ("Q", "H", "W")
_STATES = {
    "Q": SchedulerState.QUEUED,
    "W": SchedulerState.QUEUED,
    "R": SchedulerState.RUNNING,
    "S": SchedulerState.SUSPENDED,
    "U": SchedulerState.SUSPENDED,
}


def target(job_id: str) -> Target:
    """`7[3].server` is task 3 of `7[].server`."""
    task = _TASK.fullmatch(job_id)
    return Target(f"{task[1]}[]{task[3]}", int(task[2])) if task else Target(job_id)


def job_id(target: Target) -> str:
    return target.native_id if target.index is None else target.native_id.replace("[]", f"[{target.index}]")


def tag(job: Attributes, arguments: str | None) -> str | None:
    """`arguments` are qsub's, for a job known by id, in case a site's hook has redirected its output."""
    found = _TAG_IN_PATH.search(job.get("Output_Path", "")) or _TAG_IN_ARGUMENTS.search(arguments or "")
    return found[1] if found else None


def integer(text: str | None) -> int | None:
    return int(text) if text and _INTEGER.fullmatch(text) else None


def seconds(text: str | None) -> int | None:
    clock = _CLOCK.fullmatch(text) if text else None
    return int(clock[1] or 0) * 3600 + int(clock[2] or 0) * 60 + int(clock[3]) if clock else None


def size(text: str | None) -> int | None:
    """Bytes. A job that ended before it was first sampled shows 0kb, which is no measurement."""
    match = _SIZE.fullmatch(text.lower()) if text else None
    if not match:
        return None
    return int(match[1]) << 10 * " kmgtp".index(match[2] or " ") << 3 * (match[3] == "w") or None


def check(name: str, job: Attributes, own: Mapping[str, Callable[[str], object]]) -> None:
    """Report what cannot be read of one of the broker's jobs. `own` are the parsers of one scheduler."""
    row = {"id": name, **job}
    if "job_state" not in job:
        unreadable.report_fields("qstat", row, "job_state")
        return
    parsers: dict[str, Callable[[str], object]] = {
        "job_state": _KNOWN_STATE.fullmatch,
        **dict.fromkeys(
            ("resources_used.walltime", "resources_used.cput", "Resource_List.walltime"), seconds
        ),
        **dict.fromkeys(("resources_used.mem", "resources_used.vmem", "Resource_List.mem"), _SIZE.fullmatch),
    }
    unreadable.check("qstat", row, {**parsers, **own})


def live(job: Attributes) -> SchedulerState:
    """The state of a job that is not over. A stale exit status from an earlier attempt plays no part."""
    state = job.get("job_state", "")
    if state != "H":
        return _STATES.get(state, SchedulerState.BUSY)
    # The server's own holds, for a dependency (s, a) or an array's throttle (l), lift by themselves.
    holds = set(job.get("Hold_Types", "u")) - set("nal")
    if "after" in job.get("depend", ""):
        holds.discard("s")
    return SchedulerState.HELD if holds else SchedulerState.QUEUED


def pending_reason(job: Attributes) -> str | None:
    state, holds, comment = job.get("job_state"), job.get("Hold_Types", ""), job.get("comment")
    if state not in _WAITING:
        return None
    if state == "W":
        return "waiting for its start time"
    if state == "H" and live(job) is SchedulerState.QUEUED:
        return "waiting for the array's slot limit" if "l" in holds else f"waiting for {job.get('depend')}"
    return comment


def end(row: SchedulerRow, status: int, endings: Endings) -> None:
    """Fill in what the exit status of a finished job says."""
    row.state = SchedulerState.ENDED
    if status < 0:
        row.reason, cause = endings.get(status, (Reason.LAUNCH_FAILURE, "the job could not be run"))
        row.message = f"{cause} (exit status {status})" + (f": {row.message}" if row.message else "")
    elif status > 256:
        row.signal = status % 128
    else:
        row.exit_code = status


def record(
    job: Attributes,
    *,
    submitted: datetime | None,
    eligible: datetime | None,
    started: datetime | None,
    ended: datetime | None,
    starts: int | None,
) -> Record:
    hosts = dict.fromkeys(part.partition("/")[0] for part in job.get("exec_host", "").split("+") if part)
    waiting = job.get("job_state") in _WAITING  # If so, any times and hosts are those of an earlier run.
    return Record(
        native_state=job.get("job_state"),
        queue=job.get("queue"),
        account=job.get("Account_Name"),
        priority=integer(job.get("Priority")),
        pending_reason=pending_reason(job),
        submitted_at=submitted,
        eligible_at=eligible,
        started_at=None if waiting else started,
        ended_at=ended,
        nodes=None if waiting else ",".join(hosts) or None,
        node_count=len(hosts) or integer(job.get("Resource_List.nodect")),
        memory_bytes=size(job.get("Resource_List.mem")),
        walltime_seconds=seconds(job.get("Resource_List.walltime")),
        restarts=max(starts - 1, 0) if starts else None,
    )


def usage(job: Attributes, record: Record) -> Usage | None:
    elapsed = seconds(job.get("resources_used.walltime"))
    if elapsed is None:
        return None
    resident, virtual = size(job.get("resources_used.mem")), size(job.get("resources_used.vmem"))
    return Usage(
        elapsed_seconds=elapsed,
        cpu_seconds=seconds(job.get("resources_used.cput")),
        allocated_cpus=record.cpus,
        requested_cpus=record.cpus,
        allocated_gpus=record.gpus,
        allocated_memory_bytes=record.memory_bytes,
        requested_memory_bytes=record.memory_bytes,
        rss_bytes=Measure(peak=resident) if resident else None,
        virtual_bytes=Measure(peak=virtual) if virtual else None,
        energy_joules=integer(job.get("resources_used.energy_used")) or None,
    )
