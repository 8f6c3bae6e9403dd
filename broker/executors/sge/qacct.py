"""What qacct has on finished jobs."""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime

from broker.executors import unreadable
from broker.executors.interface import TAG_LENGTH, AccountingQuery, CommandResult, SchedulerError
from broker.executors.owners import Owners
from broker.executors.sge import qstat, values
from broker.executors.sge.settings import GridEngineNames
from broker.jobs.evidence import SchedulerRow, SchedulerState
from broker.messages.records import Measure, Record, Usage
from broker.messages.states import Reason

Entry = dict[str, str]

_FIELDS = (
    "qname hostname jobname jobnumber taskid pe_taskid account priority qsub_time start_time end_time "
    "granted_pe slots failed deleted_by exit_status ru_wallclock ru_utime ru_stime ru_maxrss ru_majflt "
    "ru_inblock ru_oublock cpu maxvmem maxrss category"
)
# qacct takes no list of jobs, so its answer is cut down on the login node, to the wanted jobs and fields.
_FILTER = (
    'function flush() { if (tag in wanted) printf "=\\n%s", entry; entry = tag = "" } '
    f'BEGIN {{ split("{_FIELDS}", names); for (i in names) kept[names[i]] }} '
    '!begun && $1 == "want" { wanted[$2]; next } '
    "/^=====/ { flush(); begun = 1; next } "
    "/^qacct ended / { flush(); print; next } "
    '!begun { print "said " $0; next } '
    f'$1 == "jobname" {{ tag = substr($2, 1, {TAG_LENGTH}) }} '
    '$1 in kept { $1 = $1; entry = entry $0 "\\n" }'
)
_BY_NUMBER = ' $1 == "jobnumber" && ($2 in wanted) { tag = $2 }'
_EPOCH = re.compile(r"\b1970\b")
_PARSERS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(
        ("qsub_time", "start_time", "end_time"), lambda text: values.moment(text) or _EPOCH.search(text)
    ),
    **dict.fromkeys(("slots", "ru_wallclock", "ru_utime", "ru_stime", "cpu"), values.number),
    **dict.fromkeys(("ru_maxrss", "maxvmem"), values.size),
    "taskid": values.integer,
}
_ABSENT = ("", "-/-", "undefined", "NONE")
_NO_MATCH = re.compile(r"job (?:name|id) .* not found")
_NO_FILE = re.compile(r"no jobs running since startup|unable to open|Permission denied")

# `failed` codes after which the job stays in the queue, to run again or in Eqw. Such an entry is never
# a job's end: the entry for that is late, or the job was deleted while it waited.
_STAYS = frozenset({*range(1, 12), *range(24, 37), 38})
_NODE_FAILURES = frozenset({18, 19, 20, 21, 22})
_SIGNALLED = frozenset({17, 100})
_BLOCK = 512


def command(queries: Sequence[AccountingQuery], *, by_number: bool) -> str:
    """`by_number` also finds jobs that have been renamed, but reads all the login's recent ones."""
    tags = {job.tag for job in queries}
    if by_number:
        since = datetime.fromtimestamp(max(0, min(job.since for job in queries)), UTC)
        wanted = tags | {job.native_id for job in queries if job.native_id}
        selection, program = f"-b {since:%Y%m%d%H%M} -j", _FILTER + _BY_NUMBER
    else:
        # qacct takes one pattern. The narrowest that matches all the tags keeps it from printing the login's
        # whole history.
        columns = zip(*tags, strict=True)
        letters = ("".join(sorted(set(column), key=lambda c: (c == "-", c))) for column in columns)
        pattern = "".join(each if len(each) == 1 else f"[{each}]" for each in letters) + ".*"
        wanted, selection, program = tags, f"-j {shlex.quote(pattern)}", _FILTER
    return (
        f"{{ printf 'want %s\\n' {shlex.join(sorted(wanted))}; "
        f'{values.PLAIN} qacct -o "$me" {selection} 2>&1; echo "qacct ended $?"; }} '
        f"| LC_ALL=C awk {shlex.quote(program)}"
    )


def entries(output: CommandResult) -> list[Entry] | None:
    """The entries in the order they were written, or None if the login node has no accounting file."""
    body, ended, status = output.stdout.rpartition("qacct ended ")
    if output.status or not ended:
        raise SchedulerError(f"qacct: {output.words}")
    said, *blocks = re.split(r"^=\n", body, flags=re.MULTILINE)
    if status.strip() == "127" or (not blocks and _NO_FILE.search(said)):
        return None
    if status.strip() != "0" and not _NO_MATCH.search(said):
        words = said.replace("said ", "").strip() or f"exit status {status.strip()}"
        raise SchedulerError(f"qacct: {words[-2000:]}")
    if not blocks and "jobn" in said:
        unreadable.report("qacct", said.replace("said ", ""))
        raise SchedulerError("qacct lists jobs in a form that cannot be read")
    return [dict(line.partition(" ")[::2] for line in block.splitlines()) for block in blocks]


def scheduler_rows(
    found: list[Entry], queries: Sequence[AccountingQuery], names: GridEngineNames
) -> Iterator[SchedulerRow]:
    """The end of each job and task whose last attempt is over for good."""
    attempts: dict[tuple[str, str, int | None], list[Entry]] = {}
    owners = Owners(queries)
    for entry in found:
        native_id, carried = entry.get("jobnumber", ""), qstat.tag(entry.get("jobname", ""))
        needed = ("jobnumber", "failed", "exit_status")
        if odd := [name for name in needed if values.integer(entry.get(name)) is None]:
            unreadable.report_fields("qacct", entry, *odd)
        else:
            unreadable.check("qacct", entry, _PARSERS, _ABSENT)
        if tag := owners.tag(native_id, carried, values.moment(entry.get("qsub_time"))):
            attempts.setdefault((tag, native_id, values.integer(entry.get("taskid"))), []).append(entry)
    for (tag, native_id, task), all_entries in attempts.items():
        # The tasks of a parallel job have entries too, written before the job's own.
        own = [at for at, entry in enumerate(all_entries) if entry.get("pe_taskid", "NONE") == "NONE"]
        if not own or not native_id.isdecimal():
            continue
        entry = all_entries[own[-1]]
        failed, status = values.integer(entry.get("failed")), values.integer(entry.get("exit_status"))
        deleted = entry.get("deleted_by", "NONE") != "NONE"
        if failed is None or status is None or (failed in _STAYS and not deleted):
            continue
        record = _record(entry, names)
        record.restarts = sum(values.integer(all_entries[at].get("failed")) in (24, 25) for at in own[:-1])
        parts = all_entries[own[-2] + 1 if len(own) > 1 else 0 :]
        scheduler_row = SchedulerRow(
            native_id=native_id,
            tag=tag,
            state=SchedulerState.ENDED,
            indexes=[task] if task else None,
            record=record,
            usage=_usage(entry, parts, record) if record.started_at else None,
        )
        _judge(scheduler_row, entry, failed, status)
        if deleted and failed and not scheduler_row.reason:
            scheduler_row.state, scheduler_row.message = (
                SchedulerState.CANCELLED,
                f"deleted by {entry['deleted_by']}",
            )
        yield scheduler_row


def _judge(scheduler_row: SchedulerRow, entry: Entry, failed: int, status: int) -> None:
    # Success needs both fields to be zero.
    scheduler_row.exit_code = status if status or not failed else None
    if failed:
        scheduler_row.message = f"failed {entry['failed']}"
    if failed in _SIGNALLED and 128 < status <= 128 + 64:
        scheduler_row.signal = status - 128
    if failed in _NODE_FAILURES or (failed == 100 and not status):
        scheduler_row.reason = Reason.NODE_FAILURE
    elif failed or status:
        scheduler_row.reason = _limit(entry, failed, status)


def _limit(entry: Entry, failed: int, status: int) -> Reason | None:
    """The limit that ended the job, if one did."""
    hard = _hard_requests(entry)
    slots = values.integer(entry.get("slots")) or 1
    elapsed = values.number(entry.get("ru_wallclock")) or 0
    words = entry["failed"]
    # The soft limit sends SIGUSR1, and the hard one SIGKILL.
    limit = values.seconds(hard.get({137: "h_rt", 138: "s_rt"}.get(status, "")))
    if limit and elapsed >= limit and (failed or status == 138):
        return Reason.TIME_LIMIT
    if "enforced" not in words and failed != 37:
        return None
    of_time, of_memory = re.search(r"_rt|_cpu", words), re.search(r"mem|_rss", words)
    if of_time and of_memory:
        # Son of Grid Engine has one code for all its limits.
        memory = values.size(hard.get("h_vmem") or hard.get("s_vmem"))
        over = memory and (values.size(entry.get("maxvmem")) or 0) >= memory * slots * 0.999
        return Reason.OUT_OF_MEMORY if over else Reason.TIME_LIMIT
    return Reason.OUT_OF_MEMORY if of_memory else Reason.TIME_LIMIT


def _hard_requests(entry: Entry) -> dict[str, str]:
    match = re.search(r"(?:^| )-l (\S+)", entry.get("category", "").partition("-soft")[0])
    return values.requests(match[1]) if match else {}


def _record(entry: Entry, names: GridEngineNames) -> Record:
    record = Record(
        queue=entry.get("qname"),
        account=entry.get("account"),
        submitted_at=values.moment(entry.get("qsub_time")),
        started_at=values.moment(entry.get("start_time")),
        ended_at=values.moment(entry.get("end_time")),
        nodes=entry.get("hostname"),
    )
    one_node = entry.get("granted_pe") in ("NONE", names.parallel_environment)
    qstat.describe_limits(record, values.integer(entry.get("slots")), _hard_requests(entry), one_node, names)
    return record


def _usage(own: Entry, parts: list[Entry], record: Record) -> Usage:
    def total(field: str) -> float | None:
        numbers = [number for part in parts if (number := values.number(part.get(field))) is not None]
        return round(sum(numbers), 6) if numbers else None

    def peak(readings: list[float | None]) -> Measure | None:
        known = [(value, part) for value, part in zip(readings, parts, strict=True) if value is not None]
        if not known:
            return None
        value, part = max(known, key=lambda pair: pair[0])
        average = sum(value for value, _ in known) / len(known)
        return Measure(average=average, peak=value, peak_node=part.get("hostname"))

    def counted(field: str, unit: int) -> Measure | None:
        # The kernel's counters come from the job's wait status. They are all zero where that was lost.
        numbers = [values.number(part.get(field)) if _rss(part) else None for part in parts]
        return peak([None if number is None else number * unit for number in numbers])

    waited = any(map(_rss, parts))
    return Usage(
        elapsed_seconds=values.number(own.get("ru_wallclock")),
        user_cpu_seconds=total("ru_utime") if waited else None,
        system_cpu_seconds=total("ru_stime") if waited else None,
        cpu_seconds=total("cpu") if waited else total("cpu") or None,
        allocated_cpus=record.cpus,
        requested_cpus=_requested_slots(own) or record.cpus,
        allocated_gpus=record.gpus,
        allocated_memory_bytes=record.memory_bytes,
        requested_memory_bytes=record.memory_bytes,
        rss_bytes=peak([max(_rss(part), values.size(part.get("maxrss")) or 0) or None for part in parts]),
        # Sampled, so zero for a short job.
        virtual_bytes=peak([values.size(part.get("maxvmem")) or None for part in parts]),
        page_faults=counted("ru_majflt", 1),
        disk_read_bytes=counted("ru_inblock", _BLOCK),
        disk_written_bytes=counted("ru_oublock", _BLOCK),
    )


def _rss(entry: Entry) -> int:
    # Always KiB, also where Son of Grid Engine prints it as if it were bytes: `4.516KB` is 4.5 MiB.
    return (values.size(entry.get("ru_maxrss")) or 0) * 1024


def _requested_slots(entry: Entry) -> int | None:
    match = re.search(r"-pe \S+ (\d+)", entry.get("category", ""))
    return int(match[1]) if match else None
