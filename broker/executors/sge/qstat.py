"""What qstat shows.

Its XML is read with patterns, row by row: it is not well-formed once any job holds an odd byte. A `<` in a
value is always escaped, so no job can forge a row.
"""

import html
import re
import shlex
from collections.abc import Callable, Iterator
from functools import lru_cache

from msgspec import Struct

from broker.executors import unreadable
from broker.executors.interface import TAG_PATTERN, CommandResult, SchedulerError
from broker.executors.inventory_reader import count
from broker.executors.sge import values
from broker.executors.sge.settings import GridEngineNames
from broker.jobs.evidence import SchedulerRow, SchedulerState
from broker.messages import index_ranges
from broker.messages.job import MAX_TASKS
from broker.messages.records import Record

_FIELD = re.compile(r'<(\w+)(?: name="([^"<>]*)")?[^<>]*>([^<]*)</\1>')
FILTERED = "<filtered/>"
_NAMED = re.compile(r"<JB_job_number>(\d+)<[^>]*>\s*<JB_owner>([^<]*)<[^>]*>\s*<JB_job_name>([^<]*)<")
_STATE_LETTERS = re.compile(r"[dEhRqwrtsSTNP]+")
_TAG = re.compile(rf"{TAG_PATTERN}(?=\.)")
_DETAIL = re.compile(r"([a-z][a-z_ -]*?) *(?:\d+)?: +(.*)")


class Row(Struct, gc=False):
    """A job, a running task, or the waiting tasks of an array that share a state."""

    fields: dict[str, str]
    hard: dict[str, str]
    environment: tuple[str, str] | None  # The job asked for this parallel environment and range of slots.
    hidden: bool = False  # qstat's filters hide it, so only its number and name are known.

    @property
    def id(self) -> str:
        return self.fields.get("JB_job_number", "")

    @property
    def name(self) -> str:
        return self.fields.get("full_job_name") or self.fields.get("JB_name", "")

    @property
    def state(self) -> str:
        return self.fields.get("state", "")


class Details(Struct, frozen=True):
    """What only `qstat -j` tells."""

    name: str = ""
    account: str | None = None
    submitted: str | None = None
    eligible: str | None = None
    error: str | None = None
    why_pending: str | None = None


def command(states: str) -> str:
    return f'{values.PLAIN} qstat -xml -r -s {states} -u "$me"'


def poll(prefix: str) -> str:
    """The listing, and after it the jobs that it may hide.

    qstat adds the options in the sge_qstat files to its own, and most of its filters cannot be undone. They
    do not apply to `-j`, so that is asked as well where such a filter is set.
    """
    files = '"${SGE_ROOT:-/var/lib/gridengine}/${SGE_CELL:-default}/common/sge_qstat" ~/.sge_qstat .sge_qstat'
    return (
        f"if grep -Eqs '^([^#]*[[:space:]])?-(q|qs|l|pe|g|j|jc|U)([[:space:]]|$)' {files}; "
        f"then {command('prs')} -q '*'; {unfiltered(prefix + '*')}; else {command('prs')}; fi"
    )


def unfiltered(jobs: str) -> str:
    """List the jobs that have these numbers or names, whatever filters are set."""
    return (
        f'echo "{FILTERED}$me"; {values.PLAIN} qstat -xml -j {shlex.quote(jobs)} | '
        "LC_ALL=C grep -aE '</?(JB_job_number|JB_owner|JB_job_name|detailed_job_info|unknown_jobs)'"
    )


def polled(output: CommandResult) -> list[Row]:
    shown, filtered, everything = output.stdout.partition(FILTERED)
    if not filtered:
        return list(rows(output))
    if "</detailed_job_info>" not in everything and "</unknown_jobs>" not in everything:
        raise SchedulerError(f"qstat: {output.stderr.strip() or 'no complete answer'}")
    # With no state they are BUSY, unless a later row says more. `-j` shows every user's jobs, even with `-u`.
    me = everything.partition("\n")[0]
    hidden = [
        Row({"JB_job_number": id, "JB_name": name}, {}, None, hidden=True)
        for id, owner, name in _NAMED.findall(everything)
        if owner == me
    ]
    return [*hidden, *_rows(shown)] if shown.rstrip().endswith("</job_info>") else hidden


def rows(output: CommandResult) -> Iterator[Row]:
    if (
        output.status
        or "<job_info" not in output.stdout
        or not output.stdout.rstrip().endswith("</job_info>")
    ):
        raise SchedulerError(f"qstat: {output.words}")
    return _rows(output.stdout)


@lru_cache(maxsize=1)
def by_id(output: CommandResult) -> dict[str, list[Row]]:
    """Many updates share one listing, which is read once."""
    found: dict[str, list[Row]] = {}
    for row in rows(output):
        found.setdefault(row.id, []).append(row)
    return found


def _rows(xml: str) -> Iterator[Row]:
    head, *texts = xml.split("<job_list")
    if "<JB_" in head:
        unreadable.report("qstat", head[max(0, head.index("<JB_") - 100) :])
        raise SchedulerError("qstat lists jobs in a form that cannot be read")
    for text in texts:
        row = Row({}, {}, None)
        for element, name, raw in _FIELD.findall(text):
            value = html.unescape(raw) if "&" in raw else raw
            if element == "hard_request":
                row.hard[name] = value
            elif element == "requested_pe":
                row.environment = (name, value)
            elif element in ("hard_req_queue", "predecessor_jobs") and element in row.fields:
                row.fields[element] += f",{value}"
            else:
                row.fields[element] = value
        yield row


def scheduler_state(state: str) -> SchedulerState:
    """Grid Engine's state is a set of letters, which are checked here in order of precedence."""
    if not _STATE_LETTERS.fullmatch(state) or "d" in state:
        return SchedulerState.BUSY
    if "q" in state:
        return (
            SchedulerState.STUCK
            if "E" in state
            else SchedulerState.HELD
            if "h" in state
            else SchedulerState.QUEUED
        )
    if not set(state).isdisjoint("sSTNP"):
        return SchedulerState.SUSPENDED
    return SchedulerState.RUNNING if "r" in state else SchedulerState.BUSY


def tag(name: str) -> str | None:
    """The tag that a job's name starts with, whichever site or broker gave it."""
    return match[0] if (match := _TAG.match(name)) else None


def scheduler_row(row: Row, tag: str | None, names: GridEngineNames, details: Details | None) -> SchedulerRow:
    details = details or Details()
    found = SchedulerRow(
        native_id=row.id if row.id.isdecimal() else "", tag=tag, state=scheduler_state(row.state)
    )
    if not row.hidden:
        _check(row)
    if not row.state:
        if details.error:
            found.state, found.message = SchedulerState.STUCK, details.error
        return found
    if tasks := row.fields.get("tasks"):
        found.indexes = index_ranges.expand(tasks, MAX_TASKS)
        if found.indexes is None:
            found.state = SchedulerState.BUSY
    queue, _, node = row.fields.get("queue_name", "").partition("@")
    found.record = record = Record(
        native_state=row.state,
        queue=queue or row.fields.get("hard_req_queue"),
        account=details.account,
        priority=values.number(row.fields.get("JAT_prio")),
        submitted_at=values.moment(row.fields.get("JB_submission_time") or details.submitted),
        eligible_at=values.moment(details.eligible),
        started_at=values.moment(row.fields.get("JAT_start_time")),
        nodes=node or None,
    )
    one_node = row.environment is None or row.environment[0] == names.parallel_environment
    describe_limits(record, values.integer(row.fields.get("slots")), row.hard, one_node, names)
    if found.state is SchedulerState.STUCK:
        found.message = details.error or f"Grid Engine put the job in state {row.state}"
    elif found.state is SchedulerState.QUEUED:
        record.pending_reason = details.why_pending
    elif found.state is SchedulerState.HELD and (parents := row.fields.get("predecessor_jobs")):
        record.pending_reason = f"waits for job {parents}"
    return found


def _check(row: Row) -> None:
    if missing := [
        name for name in ("JB_job_number", "JB_name", "state", "slots") if not row.fields.get(name)
    ]:
        unreadable.report_fields("qstat", row.fields, *missing)
        return
    parsers: dict[str, Callable[[str], object]] = {
        "JB_job_number": count,
        "state": _STATE_LETTERS.fullmatch,
        "tasks": index_ranges.parse,
        "slots": count,
        "JB_submission_time": values.moment,
        "JAT_start_time": values.moment,
    }
    unreadable.check("qstat", row.fields, parsers)


def describe_limits(
    record: Record, slots: int | None, hard: dict[str, str], one_node: bool, names: GridEngineNames
) -> None:
    record.cpus = slots
    record.node_count = 1 if one_node else None
    record.walltime_seconds = values.seconds(hard.get("h_rt"))
    if slots and (memory := values.size(hard.get(names.memory_resource))):
        record.memory_bytes = memory * slots
    if slots and (gpus := values.number(hard.get(names.gpu_resource or ""))) is not None:
        if names.gpus_per == "slot":
            record.gpus = round(gpus * slots)
        elif names.gpus_per == "job" or one_node:
            record.gpus = round(gpus)


def details(text: str) -> dict[str, Details]:
    """Plain `qstat -j`, by job id. Unlike the XML form, it puts the scheduler's reasons beside each job."""
    found = {}
    for block in re.split(r"^={20,}\n", text, flags=re.MULTILINE)[1:]:
        fields: dict[str, list[str]] = {}
        lines: list[str] = []
        for line in block.splitlines():
            if match := _DETAIL.match(line):
                lines = fields.setdefault(match[1].replace(" ", "_"), [])
                lines.append(match[2].strip())
            elif line.startswith(" ") and line.strip():
                lines.append(line.strip())
        first = {key: lines[0] for key, lines in fields.items()}
        # Lines about closed queues are about the cluster, and may be thousands: the job's own come first.
        why = sorted(fields.get("scheduling_info", ()), key=lambda line: line.startswith("queue instance"))
        why = [line for line in why if line and line != "-" and "is turned off" not in line]
        if "job_number" not in first:
            # The whole block is not reported, because it holds the job's environment.
            unreadable.report("qstat -j", block.partition("\n")[0])
        found[first.get("job_number", "")] = Details(
            name=first.get("job_name", ""),
            account=first.get("account"),
            submitted=first.get("submission_time"),
            eligible=first.get("execution_time"),
            error=first.get("error_reason"),
            why_pending="; ".join(why[:5])[:1000] or None,
        )
    return found
