"""What a spool keeps in case the database is restored: writing it, and reading folders back."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from shlex import join

import msgspec
from more_itertools import chunked

from broker.executors.interface import Executor
from broker.jobs.evidence import Exit, WrapperRecord
from broker.jobs.manifests import Manifest
from broker.jobs.model import BROKER, ENDED, WITHDRAWN
from broker.jobs.restoring import Folder
from broker.jobs.results import Result
from broker.spool import packing, records
from broker.spool.directory import FOLDER, Spool
from broker.ssh.shell import remote_code

_FOLDERS_PER_CALL = 500


class SpoolState(msgspec.Struct):
    serial: int
    busy: bool  # A holder of the lease has acted here in the last minute.
    epochs: list[int]


def evidence(serial: int, stored: Sequence[str]) -> list[str]:
    """Lines that write down the serial, and copy records that are about to leave the inbox."""
    return [remote_code("spool/scripts/results.sh"), f"note_serial {serial}", join(["keep_records", *stored])]


async def keep_results(spool: Spool, results: Mapping[str, Result]) -> set[str]:
    """Returns the uids of those that could not be written."""
    lines = [join(["keep_result", uid, msgspec.json.encode(one).decode()]) for uid, one in results.items()]
    # A missing folder needs no result, but while the spool's file system is away every folder is missing.
    script = [remote_code("spool/scripts/results.sh"), "require_spool", *lines]
    answer = await spool.call(script, prefer_sh=True)
    return {frame.fields[0] for frame in answer.of("unwritten")}


async def keep_cancels(spool: Spool, uids: Sequence[str]) -> None:
    """Note that these jobs are being cancelled, or a restore would take their deaths for failures."""
    if uids:
        await spool.call([*spool.evidence(()), join(["keep_cancels", *uids])])


async def state(spool: Spool) -> SpoolState:
    (frame,) = (await spool.call([remote_code("spool/scripts/folders.sh"), "show_spool"])).of("spool")
    epochs = [int(name) for name in frame.text.split() if name.isdecimal()]
    return SpoolState(int(frame.fields[0]), frame.fields[1] == "1", epochs)


async def has_any(spool: Spool, uids: Sequence[str]) -> bool:
    return bool(
        (await spool.call([remote_code("spool/scripts/folders.sh"), join(["any_folder", *uids])])).of("found")
    )


async def changed(spool: Spool, seconds: float | None) -> set[str]:
    """The uids whose folders have changed within so long, or all."""
    minutes = "" if seconds is None else math.ceil(seconds / 60)
    (frame,) = (await spool.call([remote_code("spool/scripts/folders.sh"), f"changed_folders {minutes}"])).of(
        "changed"
    )
    return set(FOLDER.findall(frame.text))


async def read(spool: Spool, executor: Executor, uids: Sequence[str]) -> dict[str, Folder]:
    """What the folders hold, but for records that are still in the inbox. Empty ones are left out.

    A job's own folder comes with those that its manifests name, in `others`.
    """
    found = await _read(spool, executor, uids)
    named = {one.uid for folder in found.values() for one in folder.manifests} - set(uids)
    known = dict(found)
    for some in chunked(sorted(named), _FOLDERS_PER_CALL):
        known |= await _read(spool, executor, some)
    for uid, folder in found.items():
        folder.others = {one.uid: known.get(one.uid, Folder()) for one in folder.manifests if one.uid != uid}
    return found


async def _read(spool: Spool, executor: Executor, uids: Sequence[str]) -> dict[str, Folder]:
    answer = await spool.call([remote_code("spool/scripts/folders.sh"), join(["show_folders", *uids])])
    found: defaultdict[str, Folder] = defaultdict(Folder)
    for frame in answer.of("packed"):
        uid = frame.fields[0]
        for name, text in packing.files(frame.text).items():
            if name.startswith("try."):
                once = "".join(text.partition(f"\n{uid} end\n")[:2])
                found[uid].submit_results[int(name[4:])] = records.submit_result(executor, uid, once)
            elif name == "mark":
                _add_lock(found[uid], text)
            elif name == "result":
                _add_result_lines(found[uid], text)
    for frame in answer.of("claim"):
        uid, number = frame.fields
        found[uid].submit_results[int(number)] = records.submit_result(executor, uid, frame.text)
    for frame in answer.of("holder"):
        _add_lock(found[frame.fields[0]], frame.text)
    for frame in answer.of("closed"):
        found[frame.fields[0]].closed = True
    for frame in answer.of("result"):
        _add_result_lines(found[frame.fields[0]], frame.text)
    for folder in found.values():  # A folder that was packed twice has its later lines first.
        folder.manifests.sort(key=lambda one: (one.number, one.submission))
    return dict(found)


def _add_lock(folder: Folder, text: str) -> None:
    """A lock of the broker's that gives no reason was taken for a cancel, or by the first release."""
    words = text.split()
    folder.holder = BROKER if words[0].startswith(BROKER) else words[0]
    folder.locked_as = next((word for word in words if word in (WITHDRAWN, ENDED)), None)


def _add_result_lines(folder: Folder, text: str) -> None:
    for line in text.split("\n"):
        if line.startswith("{"):
            with suppress(msgspec.DecodeError):  # If a full disk cut it short, it was written again.
                folder.result = msgspec.json.decode(line, type=Result)
        elif line.startswith("sent "):
            with suppress(msgspec.DecodeError):  # If it was cut short, its submission was not made.
                folder.manifests.append(msgspec.json.decode(line[5:], type=Manifest))
        elif line == "cancel":
            folder.cancel_noted = True
        elif record := records.wrapper_record(line):
            folder.records.append(record)


async def add_discarded_records(spool: Spool, found: Mapping[str, Folder]) -> None:
    """Add the wrapper records that the first release discarded once it had stored them.

    They are rebuilt from the wrapper's other files. Those do not tell the time, so it is given as 0.
    """
    uids = [uid for uid, folder in found.items() if folder.holder and not folder.result]
    if not uids:
        return
    answer = await spool.call([remote_code("spool/scripts/folders.sh"), join(["show_runs", *uids])])
    kept = {(uid, one.index, one.start, bool(one.exit)) for uid in uids for one in found[uid].records}
    for frame in answer.of("run"):
        uid, start, task = frame.fields
        index = int(task.removeprefix("index.")) if "." in task else None
        exit = _reported_exit(frame.text)
        if (uid, index, int(start), bool(exit)) not in kept:
            found[uid].records.append(WrapperRecord(uid, found[uid].holder or "", index, int(start), 0, exit))


def _reported_exit(report: str) -> Exit | None:
    """A report has the script's pid, any remark on a fatal signal, a note of any CONT, and the status."""
    lines = [line for line in report.splitlines() if line and not line.startswith(("pid ", "continued"))]
    if not lines or not lines[-1].isdecimal():
        return None
    code = int(lines[-1])
    return Exit(code, 0, killed=code > 128 and len(lines) > 1, from_report=True)
