"""A login node that runs the scripts of the real `Spool`, with a method for each of their shell functions.

The methods restate broker/spool/scripts, so a new function there needs a method of the same name here.
"""

import asyncio
import functools
import inspect
import json
import re
import shlex
import time

import msgspec

from broker.jobs.model import BROKER
from broker.ssh.shell import Answer, Frame, remote_code, remote_file
from tests.model.scheduler import AT_CAP, Submission
from tests.model.spool import Claim, Folder

SUBMIT_TIMEOUT = 8
# What a submit command can do, apart from working.
SUBMIT_FAULTS = (
    *("lies", "lands late", "is slow", "fails oddly", "defers", "rejects"),
    *("dies before", "dies after", "uses up the batch's time"),
)
_LIBRARIES = ("spool.sh", "submit.sh", "results.sh", "folders.sh", "retry.sh", "pack.sh", "archive.sh")
# The model has no output files.
_WITHOUT_EFFECT = {"chmod", "mkdir", "scrub", "copy_log", "stderr_tail"}
_WITHOUT_EFFECT |= {"show_runs", "rename_logs", "drop", "remove_packed", "end_batch", "require_spool"}
_COMMAND = re.compile(r"""(?:'[^']*'|"[^"]*"|[^\n'"])+""")
_PIECE = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s'"]+)""")
_WORD = re.compile(f"(?:{_PIECE.pattern})+")


class _Exit(Exception):
    pass


@functools.lru_cache(200)
def _commands(script):
    """The words of each command, without the definitions of functions. `shlex.split` would be too slow."""
    script = script.replace(shlex.quote(remote_file("spool/scripts/wrapper.sh")), "")
    for name in _LIBRARIES:
        script = script.replace(remote_code(f"spool/scripts/{name}"), "")
    return [
        ["".join(map("".join, _PIECE.findall(word[0]))) for word in _WORD.finditer(line)]
        for line in _COMMAND.findall(script)
    ]


class Script:
    """One run of a script. `site` has the spool and the scheduler, and `scenario` chooses the faults."""

    def __init__(self, scenario, site, text):
        self._scenario, self._site, self._spool, self._text = scenario, site, site.spool, text
        self._variables, self._frames, self._out_of_time = {}, [], False

    async def execute(self):
        try:
            for name, *arguments in _commands(self._text):
                if "=" in name:
                    self._variables.update(word.split("=", 1) for word in (name, *arguments))
                elif [name, *arguments[:1]] == ["say", "times;"]:
                    self._claim_times()
                elif name not in _WITHOUT_EFFECT and inspect.iscoroutine(
                    running := getattr(self, name)(*arguments)
                ):
                    await running
        except _Exit:
            pass
        return Answer(self._frames, 0)

    def say(self, kind, *fields, body=""):
        self._frames.append(Frame(kind, list(fields), body.encode()))

    def fence(self):
        epoch = int(self._variables["hb_epoch"])
        if epoch < self._spool.epoch:
            self._scenario.reached["a former holder is fenced"] += 1
            self.say("fenced")
            raise _Exit
        self._spool.epoch = epoch

    def probe(self, files):
        self.say("writable")

    def inbox(self):
        self.say("inbox", body="\n".join(self._spool.inbox))
        self.say("complete")

    def discard(self, *names):
        self._spool.inbox[:] = [name for name in self._spool.inbox if name not in names]

    def folders(self, *uids):
        for uid in uids:
            self._spool.folders.setdefault(uid, Folder())

    def mark(self, uid, holder):
        folder = self._spool.folders.get(uid) or Folder(closed={None})
        if holder and uid in self._spool.folders:
            if not folder.lock and holder.startswith(BROKER):
                folder.lock, folder.locked_as = BROKER, holder
            folder.lock = folder.lock or holder
        flags = (str(int(None in indexes)) for indexes in (folder.starts, folder.closed))
        tasks = " ".join(str(index) for index in folder.starts if index is not None)
        self.say("mark", uid, folder.lock or "-", *flags, body=tasks)

    def seal(self, uid, suffix):
        if folder := self._spool.folders.get(uid):
            folder.closed.add(int(suffix[1:]) if suffix else None)

    def pack(self, uid, holder, with_logs, in_use):
        if folder := self._spool.folders.get(uid):
            folder.closed.add(None)
            folder.packed = True
            folder.pool_locks.clear()

    def pool_call(self, number):
        runners = self._site.scheduler.runners
        orders, replies = runners.calls[int(number)]
        replies.update({order.allocation: runners.serve(self, order) for order in orders})

    def list_workdirs(self, folder):
        self.say("workdirs")

    def untouched(self, minutes):
        self.say("untouched")

    def note_serial(self, serial):
        self._spool.serial = max(self._spool.serial, int(serial))

    def show_spool(self):
        self.say("spool", str(self._spool.serial), "0", body=str(self._spool.epoch or ""))

    def keep_records(self, *names):
        for name in names:
            self.keep_result(name.partition(",")[0], name)

    def keep_result(self, uid, line):
        if folder := self._spool.folders.get(uid):
            folder.result.append(line)

    def keep_cancels(self, *uids):
        for uid in uids:
            self.keep_result(uid, "cancel")

    def keep_manifest(self, uid, manifest):
        if not self._out_of_time:
            self.folders(uid)
            self.keep_result(uid, f"sent {manifest}")

    def changed_folders(self, minutes=None):
        self.say("changed", body="\n".join(f"./{uid}" for uid in self._spool.folders))

    def show_folders(self, *uids):
        for uid in filter(self._spool.folders.get, uids):
            folder = self._spool.folders[uid]
            for number, claim in folder.claims.items():
                self.say("claim", uid, number, body=claim.result)
            if folder.lock:
                self.say("holder", uid, body=f"{folder.lock}\n{folder.locked_as}")
            if folder.result:
                self.say("result", uid, body="\n".join(folder.result))
            if None in folder.closed:
                self.say("closed", uid)

    def any_folder(self, *uids):
        if self._spool.folders.keys() & uids:
            self.say("found")

    def _claim_times(self):
        """This stands for all of the script in spool/receipt_times.py."""
        lines = [
            f"{claim.written_at:.3f} {uid}/try.{number}"
            for uid, number in re.findall(r"(\w+)/try\.(\d+)", self._text.rpartition("say times;")[2])
            if (claim := self._spool.folders[uid].claims.get(number))
        ]
        self.say("times", body="\n".join(lines))
        self.say("done")
        raise _Exit

    def run(self, line):
        name, *arguments = json.loads(line)
        answer = getattr(self._site.scheduler, name)(*arguments)
        if self._scenario.happens("the scheduler's answer is lost"):
            self.say("out")
            self.say("err", "1", body="timed out")
        else:
            self.say("out", body=msgspec.json.encode(answer).decode())
            self.say("err", "0")

    def begin(self, *directories):
        self.fence()
        if time.time() > int(self._variables["hb_expiry"]):
            raise _Exit
        self.folders(*(path.rpartition("/")[2] for path in directories if "/jobs/" in path))

    async def submit(self, uid, number, workdir, script, launch, batch, batch_file, log, *command):
        if self._out_of_time:
            return
        if self._spool.folders[uid].packed:
            self.say("packed", uid)
            return
        claims = self._spool.folders[uid].claims
        if number not in claims:
            claims[number] = claim = Claim(time.time())
            dropped = list(map(int, re.search(r"hb_dropped=['\"]?([\d ]*)", launch)[1].split()))
            submission = Submission(uid, *json.loads(command[1]), dropped)
            submission.attempt = 1 + int(re.search(r'HPC_ATTEMPT="\$\(\((\d+)', launch)[1])
            self._scenario.check_stored(submission, int(number))
            self._scenario.truth.submitting(self._site, submission, number)
            native_id, error = await self._submit_command(submission)
            claim.result = f"{native_id}\n{uid} status {int(bool(error))}\n{error}\n{uid} end\n"
            claim.written_at = time.time()
        else:
            self._scenario.reached["a submission is repeated"] += 1
        self.say("receipt", uid, body=claims[number].result)

    async def _submit_command(self, submission):
        """Returns what the command writes to its standard output and standard error."""
        if not self._site.scheduler.has_room(submission):
            self._out_of_time = True  # The batch stops here.
            return "", AT_CAP
        fault, accept = self._scenario.submit_fault(), self._site.scheduler.accept
        match fault:
            case "lies":
                accept(submission)
                return "", "timed out"
            case "lands late":
                submission.late = True
                self._site.late.append(submission)
                return "", "timed out"
            case "fails oddly" | "rejects":
                self._scenario.truth.refused.add(submission.job_id)
                return "", "no such queue" if fault == "rejects" else "words that nobody knows"
            case "defers":
                return "", "too many jobs"
            case "dies before" | "dies after":
                if fault == "dies after":
                    accept(submission)
                raise _Exit
            case "is slow" | "uses up the batch's time":
                await asyncio.sleep(SUBMIT_TIMEOUT / 4)
                self._out_of_time = fault != "is slow"
        return accept(submission), ""
