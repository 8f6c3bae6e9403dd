"""Reading the log of a pool's runner, which `scripts/runner.sh` writes."""

from collections.abc import Iterator

from broker.jobs.evidence import Exit
from broker.jobs.runner_records import Began, Declined, Exited, Key, Left, RunnerRecord, Signalled, Started
from broker.messages.records import Measure, Usage
from broker.spool.records import LAUNCH_ERRORS

# The runner counts time, and Linux counts CPU time, in hundredths of a second.
_TICKS = 100
_NEVER_BEGAN = 97


def key_text(key: Key) -> str:
    """The key as the feed and the log have it. The runner uses it in the names of variables."""
    return f"{key.uid}_{'' if key.task is None else key.task}_{key.number}"


def _key(text: str) -> Key:
    uid, task, number = text.split("_")
    return Key(uid, int(task) if task else None, int(number))


def read(data: bytes, *, ended: bool = False) -> tuple[list[RunnerRecord], int]:
    """Return the records in a part of the log, and how many of its bytes need not be read again.

    NFS shows zeros where data is still on its way, so reading stops there unless the runner has `ended`.
    A line that does not end in ` .` was cut short, and the runner has written it again if it could.
    """
    whole = data if ended else data.partition(b"\0")[0]
    size = whole.rfind(b"\n") + 1
    records: list[RunnerRecord] = []
    for line in whole[:size].decode(errors="replace").split("\n"):
        if line.endswith(" .") and "\0" not in line:
            records += _records(line.split(" ")[:-1])
    return records, size


def _records(words: list[str]) -> Iterator[RunnerRecord]:
    match words:
        case ["started", key, time]:
            yield Started(_key(key), int(time) / _TICKS)
        case ["exits", stopped, *exits]:
            yield from (_exited(text, stopped == "1") for text in exits)
        case ["declined", key, cause]:
            yield Declined(_key(key), cause)
        case ["signalled", key, request, delivered]:
            yield Signalled(int(request), _key(key), delivered == "1")
        case ["began", time, ends_at, node]:
            yield Began(int(time) / _TICKS, int(ends_at) / _TICKS, node)
        case ["left", time, stopped]:
            yield Left(int(time) / _TICKS, stopped == "1")


def _exited(text: str, stopped: bool) -> Exited:
    key, time, code, how, why, has_result, user, system, elapsed, cpus, memory, gpus, peak = text.split(",")
    # If a job is stopped while its software is being prepared, the stop is the cause.
    interrupted = how == "software" and bool(why or stopped)
    error = None if interrupted else LAUNCH_ERRORS.get(how)
    exit = Exit(
        _NEVER_BEGAN if error or (interrupted and code == "0") else int(code),
        int(time) / _TICKS,
        killed=how == "killed",
        told_to_stop=stopped,
        launch_error=error,
        left_file=has_result == "1" or (how == "software" and not interrupted),
    )
    usage = Usage(
        elapsed_seconds=int(elapsed) / _TICKS,
        user_cpu_seconds=int(user) / _TICKS,
        system_cpu_seconds=int(system) / _TICKS,
        cpu_seconds=(int(user) + int(system)) / _TICKS,
        allocated_cpus=int(cpus),
        allocated_gpus=int(gpus) or None,
        allocated_memory_bytes=int(memory) or None,
        rss_bytes=Measure(peak=int(peak) * 1024) if peak else None,
    )
    return Exited(_key(key), exit, usage, timed_out=why == "time_limit", cancelled=why == "cancel")
