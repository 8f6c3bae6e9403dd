"""Rules for transfers, with no I/O: paths, keys, limits, and how stored outputs affect a job's outcome."""

import re
from collections.abc import Collection, Iterable, Sequence

import msgspec
from msgspec.structs import replace

from broker.jobs.model import Outcome
from broker.messages.files import Collected, StoredFile
from broker.messages.states import Reason, State

# This limit applies to each job, in each direction.
MAX_FILES = 100_000
MAX_KEY_BYTES = 1024
# This keeps a reply that lists outputs well under RabbitMQ's limit on the size of a message.
MAX_LISTING_BYTES = 10 * 1024**2
# The start of the name of the folder, in the working directory, that holds unfinished inputs.
STAGING_PREFIX = ".hpc-broker-staging-"
# The start of the name of a file that is being written to a directory store.
UNFINISHED = ".hpc-broker-unfinished-"
# The name of the object that stands for an empty folder in an object store.
EMPTY_FOLDER = ".hpc-broker-empty-folder"

# This matches control characters, and the surrogates that stand for bytes which are not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f\udc80-\udcff]")
_RESERVED = re.compile(rf"(?<![^/])(?={re.escape(UNFINISHED)}|{re.escape(EMPTY_FOLDER)})\.")


class Fault(Exception):
    """A transfer failed. The message is shown to the job's owner. A `transient` fault is worth retrying."""

    def __init__(self, message: str, *, transient: bool = False) -> None:
        super().__init__(printable(message))
        self.transient = transient


def parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]


def normalize(*pieces: str) -> str:
    """Join pieces into a relative path with no `.` or empty parts. The top folder is the empty string."""
    return "/".join(parts("/".join(pieces)))


def names_folder(path: str) -> bool:
    return path.rpartition("/")[2] in ("", ".")


def within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def printable(path: str) -> str:
    """Replace each byte of a name that a key or a message cannot hold with `%XX`."""
    return _UNPRINTABLE.sub(lambda match: f"%{ord(match[0]) & 0xFF:02X}", path)


def escaped(key: str, unsupported: str = "") -> str:
    """Like `printable`, but also escape the `unsupported` characters and the broker's reserved names."""
    escapes = {
        ord(character): "".join(f"%{byte:02X}" for byte in character.encode()) for character in unsupported
    }
    return _RESERVED.sub("%2E", printable(key).translate(escapes))


def output_keys(prefix: str, path: str, aside: str) -> tuple[str, str]:
    """Return an output's usual key, and the key to use if it must not replace an existing file.

    The second key has the folder `aside` inserted after the prefix's last slash.
    """
    folder, _, start = prefix.rpartition("/")
    return normalize(prefix + path), normalize(folder, aside, start + path)


def folders_for(files: Collection[str], empty: Iterable[str]) -> list[list[str]]:
    """Return the folders that the paths need, grouped by depth so that parents can be created first.

    Raises a Fault if a path is needed both as a file and as a folder.
    """
    needed: set[str] = set()
    for folder in (*empty, *(path.rpartition("/")[0] for path in files)):
        while folder and folder not in needed:
            if folder in files:
                raise Fault(f"the inputs make {folder} both a file and a folder")
            needed.add(folder)
            folder = folder.rpartition("/")[0]
    levels: dict[int, list[str]] = {}
    for folder in needed:
        levels.setdefault(folder.count("/"), []).append(folder)
    return [levels[depth] for depth in sorted(levels)]


def listing(stored: Sequence[StoredFile]) -> list[StoredFile]:
    """Return as many of the files as fit in one reply."""
    room = MAX_LISTING_BYTES
    for count, file in enumerate(stored):
        room -= len(msgspec.json.encode(file)) + 1
        if room < 0:
            return list(stored[:count])
    return list(stored)


def select(collected: Collected | None, job_id: str, path: str | None) -> list[StoredFile]:
    """Return a job's outputs in the order of their paths: all, or the file or folder at `path`.

    A file that went to several stores is returned once. Raises a Fault if there is none, or some are unknown.
    """
    if collected is None or not collected.count:
        raise Fault(f"job {job_id} stored no outputs, or ended too long ago for their list to be kept")
    if len(collected.files) < collected.count:
        raise Fault(f"the list of the outputs of job {job_id} is incomplete; take them from the store by key")
    top = normalize(path or "")
    by_path = {}
    for file in collected.files:
        # The first release recorded no paths, but its keys were a prefix and then the path.
        name = file.path or file.key.removeprefix(f"{job_id}/")
        if not top or within(name, top):
            by_path[name] = file if file.path else replace(file, path=name)
    if not by_path:
        raise Fault(f"job {job_id} stored no output {path}")
    return [by_path[name] for name in sorted(by_path)]


def after_collection(outcome: Outcome, collected: Collected, remark: str | None) -> Outcome:
    """Add the result of storing a job's outputs to its outcome.

    A job whose outputs are missing must not count as completed, or its children would start without them.
    """
    error, aside = collected.error, None
    if collected.set_aside:
        first = collected.files[0]
        aside = (
            f"{collected.set_aside} of {collected.count} outputs set aside so as to replace nothing, "
            f"first {first.store}:{first.instead_of} as {first.key}"
        )
    messages = [
        outcome.message,
        f"the required output {', '.join(collected.missing)} matched no file" if collected.missing else None,
        aside,
        error and f"outputs were not stored and are still on the cluster: {error}",
        remark,
    ]
    outcome = replace(outcome, message="; ".join(filter(None, messages)) or None)
    if collected.missing and outcome.state is State.COMPLETED:
        return replace(outcome, state=State.FAILED, reason=Reason.MISSING_OUTPUT.value)
    if error and outcome.state is State.COMPLETED:
        return replace(outcome, state=State.FAILED, reason=Reason.STAGING.value)
    return outcome
