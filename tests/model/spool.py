"""A site's spool in memory, with the wrapper's part in the run lock."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Claim:
    written_at: float
    result: str = ""


@dataclass
class Folder:
    claims: dict[str, Claim] = field(default_factory=dict)  # by the number of the submission
    lock: str | None = None
    locked_as: str = ""  # what the broker asked for, if it has the lock
    starts: Counter = field(default_factory=Counter)  # by index, which is None outside an array
    closed: set = field(default_factory=set)  # of indexes, with None for the whole job
    packed: bool = False
    launches: dict = field(default_factory=dict)  # a pooled job's files, by their number
    pool_locks: dict = field(default_factory=dict)  # their holders, by index and number
    result: list[str] = field(default_factory=list)  # the lines of that file


class Spool:
    """`lag` tells how long the login node takes to see a record that a compute node has just written."""

    def __init__(self, lag):
        self.folders, self.inbox, self.epoch, self.serial = {}, [], 0, 0
        self._lag = lag

    def begin_script(self, job):
        """Do what wrapper.sh does before the script, and return whether the script may run."""
        folder = self.folders[job.submission.uid]
        if job.index in job.submission.dropped or folder.closed & {None, job.index}:
            return False
        folder.lock = folder.lock or job.native_id
        if folder.lock != job.native_id:
            return False
        folder.starts[job.index] += 1
        self._record(job)
        return True

    def end_script(self, job, how):
        self._record(job, how)

    def _record(self, job, *how):
        uid, index = job.submission.uid, "" if job.index is None else job.index
        fields = [uid, job.native_id, index, self.folders[uid].starts[job.index], int(time.time()), *how]
        name = ",".join(map(str, fields))
        if lag := self._lag():
            asyncio.get_running_loop().call_later(lag, self.inbox.append, name)
        else:
            self.inbox.append(name)
