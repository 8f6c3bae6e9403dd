"""The cluster's side of pools: the runner's script, and one call that feeds runners and reads their logs.

`scripts/feed.sh` describes the files. Every part of a call may be repeated without harm.
"""

import posixpath
import re
from collections.abc import Iterator, Sequence
from shlex import join, quote
from typing import NamedTuple

from more_itertools import chunked
from msgspec import Struct, field, json
from msgspec.structs import replace

from broker.executors.interface import Executor
from broker.executors.launch_plan import LaunchPlan
from broker.jobs.manifests import Manifest
from broker.jobs.model import Numbering
from broker.jobs.runner_records import Key, RunnerRecord
from broker.spool import launch, runner_log
from broker.spool.directory import NAMES_PER_COMMAND, Spool, SpoolError, suffix
from broker.spool.runner_log import key_text
from broker.ssh.shell import Frame, remote_code

_LOG_BYTES = 1 << 20
_NO_LIMIT = 1 << 62


class Files(Struct):
    """The script and the launch file of a job, or of some tasks of an array."""

    uid: str
    number: int
    plan: LaunchPlan
    # This is the uid of the job's first folder, and the manifest to keep there so that a restored database
    # can find these files.
    manifest: tuple[str, Manifest] | None = None


class Entry(Struct, gc=False):
    """A job or a task that a runner is to start."""

    key: Key
    launch: int  # The number of its `Files`.
    cpus: int
    memory: int  # In bytes.
    gpus: int
    walltime: int  # In seconds.


class Order(Struct, kw_only=True):
    """What is to be done for one allocation, in the order of these fields."""

    allocation: str  # If this is empty, there is no feed and no log.
    files: Sequence[Files] = ()
    take_back: Sequence[Key] = ()
    entries: Sequence[Entry] = ()
    cancel: Sequence[Key] = ()
    signals: Sequence[tuple[int, Key, str]] = ()  # Each has its request's id, so that it is sent only once.
    leave: bool = False  # Start nothing more, and leave when the running jobs have ended.
    offset: int = 0  # Where to read the log from.
    ended: bool = False  # The allocation is over, so a hole in its log will never be filled.


class Lock(NamedTuple):
    number: int
    holder: str  # BROKER, the allocation whose runner has it, or `unknown` if that runner's node crashed.


class Reply(Struct):
    offset: int
    records: list[RunnerRecord] = field(default_factory=list)
    more: bool = False  # The log has not been read to its end.
    fed: bool = True  # Otherwise the spool refused a write, and any of the feed's lines may be missing.
    # For each key to take back, the first lock from its number on that the broker did not have before. A key
    # is left out if nobody can tell yet who has that lock.
    locks: dict[Key, Lock] = field(default_factory=dict)
    # These exceptions were raised in the broker's own code, and are keyed by uid. Those jobs were not fed.
    faults: dict[str, Exception] = field(default_factory=dict)


def runner_script(
    spool: Spool,
    allocation: str,
    *,
    cpus: int,
    memory: int | None,
    gpus: int,
    walltime: int,
    idle_timeout: float,
) -> str:
    """The script of a pool's allocation. `allocation` names its feed and its log.

    Jobs may use all of `walltime`, so the scheduler must give the allocation a little more.
    """
    shell = spool.executor.job_shell
    id_variable = re.findall(r"\w+", shell.own_id)[0]
    counts = " ".join(f'{name}="$1"' for name in ("OMP_NUM_THREADS", *shell.cpu_variables))
    return "\n".join(
        [
            # With -p, bash hands the login's functions on to the jobs, but does not use them itself.
            "#!/bin/bash -p" if spool.shells.login_info.has_bash else "#!/bin/sh",
            f"hb_spool={quote(spool.path)} hb_pool={quote(allocation)}",
            f"hb_cpus={cpus} hb_memory={memory or _NO_LIMIT} hb_gpus={gpus}",
            f"hb_time={walltime * 100} hb_idle_timeout={round(idle_timeout * 100)}",
            f'hb_own_id="{id_variable}=${{{id_variable}-}}"',
            f"hb_is_warned() {{ {shell.warns_of_stop}; }}",
            f"hb_count_cpus() {{ export {counts}; }}",
            remote_code("spool/scripts/runner.sh"),
        ]
    )


def _launch_file(executor: Executor, files: Files) -> str:
    """Jobs in one allocation share the scheduler's id, so output files are named by the job id instead."""
    plan, own_id = files.plan, "$hb_id${hb_index:+_$hb_index}"
    shell = replace(
        executor.job_shell,
        native_id=plan.job_id,
        own_id=own_id,
        full_id=own_id,
        index="$hb_fed_index",
        after_update="",
    )
    if plan.spec.array:
        plan = replace(
            plan,
            submission=replace(plan.submission, numbering=Numbering()),
            variables=executor.array_variables(plan.all_indexes),
        )
    return launch.launch_file(plan, shell, files.number)


def _writing(spool: Spool, order: Order, reply: Reply) -> Iterator[str]:
    """A default working directory is private and is made here. The job makes any other on its node."""
    if not order.files:
        yield "begin_files"
    for some in chunked(order.files, NAMES_PER_COMMAND):
        lines, workdirs = [], []
        for one in some:
            try:
                script, text = one.plan.spec.job.script, _launch_file(spool.executor, one)
            except Exception as error:
                reply.faults[one.uid] = error
                continue
            size = len(script.encode()) + len(text.encode())
            lines.append(f"files {one.uid} {one.number} {size} {quote(script)} {quote(text)}")
            workdirs += [one.plan.private_workdir] if one.plan.private_workdir else []
        tenants = set(map(posixpath.dirname, workdirs))
        yield join(["begin_files", *(one.uid for one in some), *tenants, *workdirs])
        yield from [*lines, "end_files"]
        for one in some:
            if one.manifest and one.uid not in reply.faults:
                uid, manifest = one.manifest
                yield f"add_manifest {uid} {quote(json.encode(manifest).decode())}"


def _taking_back(keys: Sequence[Key]) -> Iterator[str]:
    for some in chunked(keys, NAMES_PER_COMMAND):
        yield from (f"choose_lock {key.uid} '{suffix(key.task)}' {key.number}" for key in some)
        yield "take_locks"


def _feed_text(order: Order, reply: Reply) -> str:
    """It starts with a newline, so that an earlier line that was cut short spoils none of these."""
    lines = [
        *(f"drop {key_text(key)}" for key in order.take_back),
        *(
            f"job {key_text(one.key)} {one.launch} {one.cpus} {one.memory} {one.gpus} {one.walltime}"
            for one in order.entries
            if one.key.uid not in reply.faults
        ),
        *(f"cancel {key_text(key)}" for key in order.cancel),
        *(f"signal {key_text(key)} {request} {name}" for request, key, name in order.signals),
        *["leave"] * order.leave,
    ]
    return "".join(f"\n{len(line)} {line}" for line in lines) + "\n" * bool(lines)


def _lines(spool: Spool, order: Order, reply: Reply) -> Iterator[str]:
    yield "say order; unwritten="
    yield from _writing(spool, order, reply)
    yield from _taking_back(order.take_back)
    yield '[ -z "$unwritten" ] || say unfed'
    if order.allocation:
        yield join(["open_pool", order.allocation])
        if text := _feed_text(order, reply):
            yield f"feed {quote(text)}"
        yield f"read_log {order.offset} {_LOG_BYTES}"


def _take_in(order: Order, reply: Reply, frames: Sequence[Frame]) -> None:
    keys = iter(order.take_back)
    for frame in frames:
        if frame.kind == "lock":
            key, (number, holder) = next(keys), frame.fields
            if holder != "-":
                reply.locks[key] = Lock(int(number), holder)
        elif frame.kind == "unfed":
            reply.fed = False
        elif frame.kind == "unread":
            raise SpoolError(f"cannot read the log of the pool's allocation {order.allocation}")
        elif frame.kind == "log":
            reply.records, size = runner_log.read(frame.body, ended=order.ended)
            reply.offset += size
            reply.more = size > 0 and len(frame.body) == _LOG_BYTES


async def exchange(spool: Spool, orders: Sequence[Order]) -> dict[str, Reply]:
    """Carry out the orders in one round trip, and return a reply for each allocation. Raises SshError."""
    replies = {order.allocation: Reply(order.offset) for order in orders}
    lines = [remote_code("spool/scripts/feed.sh"), "fence", *spool.evidence(())]
    for order in orders:
        lines += _lines(spool, order, replies[order.allocation])
    answer = await spool.call(lines, prefer_sh=True)
    parts: list[list[Frame]] = [[]]
    for frame in answer.frames:
        if frame.kind == "order":
            parts.append([])
        parts[-1].append(frame)
    for order, frames in zip(orders, parts[1:], strict=True):
        _take_in(order, replies[order.allocation], frames)
    return replies


async def remove(spool: Spool, allocations: Sequence[str]) -> None:
    """Remove the feeds and logs of allocations that are over."""
    await spool.call(
        ["fence", join(["rm", "-rf", "--", *(f"{spool.path}/pools/{uid}" for uid in allocations)])]
    )
