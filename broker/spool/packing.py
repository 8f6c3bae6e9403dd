"""Packing the folders of finished jobs, and reading them back. `scripts/pack.sh` has the format."""

from collections import defaultdict
from collections.abc import Iterable
from shlex import join
from typing import NamedTuple

from more_itertools import constrained_batches

from broker.spool.directory import Spool
from broker.ssh.shell import remote_code

_FOLDERS_PER_CALL = 200
# Packing a folder with logs starts extra processes, so it counts as this many folders in a call.
_WITH_LOGS = 4


class Finished(NamedTuple):
    uid: str
    lock_holder: str | None
    with_logs: bool  # Logs may have been saved to the folder, and no more will be.
    in_use: bool = False  # The job goes on, and the manifests of its later allocations go to this folder.


def _weight(folder: Finished) -> int:
    return _WITH_LOGS if folder.with_logs else 1


async def pack(spool: Spool, folders: Iterable[Finished]) -> None:
    for some in constrained_batches(folders, _FOLDERS_PER_CALL, get_len=_weight):
        lines = [
            join(["pack", one.uid, one.lock_holder or "", "1" * one.with_logs, "1" * one.in_use])
            for one in some
        ]
        await spool.call(
            [remote_code("spool/scripts/pack.sh"), "fence", *lines, "remove_packed"], prefer_sh=True
        )


def files(packed: str) -> dict[str, str]:
    """The text of each file in a pack. One that was packed twice has its lines twice."""
    lines = defaultdict(list)
    for line in packed.split("\n"):
        name, colon, text = line.partition(":")
        if colon:
            lines[name.removeprefix("./")].append(text + "\n")
    return {name: "".join(texts) for name, texts in lines.items()}
