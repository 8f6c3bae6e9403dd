"""What really happened on the clusters, and the promises that the events must keep about it."""

import json
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec.structs import replace

from broker.jobs.model import BROKER
from broker.jobs.transitions import TRANSITIONS
from broker.messages.states import FINAL_STATES, State


@dataclass
class Script:
    """What became of the script of one job or task."""

    starts: int = 0
    requeues: int = 0
    running: bool = False
    end: int | str | None = None  # of the latest start: its code, "cancelled", "requeued" or "node failed"
    dropped: bool = False  # The scheduler lost a job that had it.
    cause: str | None = None  # Why the pool's allocation that last had it died under it.
    retries: int = 0
    # These are the attempt numbers of the submissions that started the script.
    attempts: set = field(default_factory=set)
    latest: object = None  # The job in the scheduler that started it last.
    revived_and_running: bool = False


class Truth:
    """Each promise is checked at the moment when it could break. Scripts are keyed by job id and index."""

    def __init__(self, sites):
        self._sites = sites
        self.requests, self.scripts, self.changes = {}, defaultdict(Script), defaultdict(list)
        self.cancelled, self.released, self.refused = set(), set(), set()
        self.events_lag = False
        self._submissions, self._uids = set(), defaultdict(set)

    def of(self, job):
        return self.scripts[job.submission.job_id, job.index]

    def state(self, job_id, index=None):
        changes = self.changes.get((job_id, index))
        return changes and changes[-1]["state"]

    def unfinished(self):
        return [job_id for job_id in self.requests if self.state(job_id) not in FINAL_STATES]

    def submitting(self, site, submission, number):
        key = site.name, submission.uid, number
        assert key not in self._submissions, f"one submission ran the submit command twice: {submission}"
        self._submissions.add(key)
        self._uids[submission.job_id].add(submission.uid)
        # A copy that came late may have been missed by the last search for the tag.
        copies = [job for job in site.scheduler.jobs if job.submission.uid == submission.uid and not job.over]
        assert all(job.submission.late for job in copies), f"it is in the queue already: {submission}"

    def started(self, job):
        script, job_id = self.of(job), job.submission.job_id
        if job.revived:
            script.revived_and_running = True
            return
        assert not script.running and not script.revived_and_running, f"two attempts overlap: {job}"
        if script.latest and job.submission.attempt > script.latest.submission.attempt:
            retry = self.requests[job_id].retry
            assert retry and script.retries < retry.max, f"it was retried too often: {job}"
            assert script.end in (3, "node failed"), f"it was retried after {script.end}: {job}"
            script.retries += 1
        script.latest = job
        script.attempts.add(job.submission.attempt)
        barred = any(folder.locked_as == BROKER for folder in self._folders(job_id))
        assert not barred or self.requests[job_id].array, f"it started after its cancel: {job}"
        assert script.starts <= script.requeues + script.retries, f"an attempt ran twice: {job}"
        assert not {self.state(job_id), self.state(job_id, job.index)} & FINAL_STATES, f"it has ended: {job}"
        assert job_id in self.released or not self.requests[job_id].hold, f"it was never released: {job}"
        script.starts, script.running, script.end = script.starts + 1, True, None
        if (array := self.requests[job_id].array) and array.max_running:
            running = sum(self.scripts[job_id, index].running for index in array.values())
            assert running <= array.max_running, f"the array is over its throttle: {job}"

    def started_in_pool(self, job):
        assert self.state(job.submission.job_id, job.index) != "held" or self.events_lag, f"it is held: {job}"
        self.started(job)
        self.of(job).cause = None

    def stopped(self, job, how):
        script = self.of(job)
        if job.revived:
            script.revived_and_running = False
            return
        script.running, script.end = False, how
        script.requeues += how == "requeued"

    def announced(self, body):
        event = json.loads(body)
        if "seq" not in event:
            return
        job_id, index = event["job_id"], event.get("index")
        if job_id not in self.requests:
            self._take_rerun(job_id)
        changes = self.changes[job_id, index]
        assert event["seq"] == len(changes) + 1, event
        if changes:
            assert event["previous"] == changes[-1]["state"] not in FINAL_STATES, event
            assert event["state"] in TRANSITIONS[State(event["previous"])], event
        changes.append(event)
        if event["state"] in FINAL_STATES:
            if index is None:
                self._check_locked(event)
            if index is None and (array := self.requests[job_id].array):
                self._check_array([self.scripts[job_id, index] for index in array.values()], event)
            else:
                self._check_end(job_id, index, changes)

    def _take_rerun(self, job_id):
        """It may run only what did not complete, and only once that is certain not to be running."""
        old = job_id.removesuffix("-rerun1")
        request = self.requests[old]
        assert self.state(old) in ("failed", "cancelled", "rejected"), f"{old} may not be rerun"
        if request.array:
            ends = {index: self.state(old, index) for index in request.array.values()}
            assert "lost" not in ends.values(), f"{old} has a lost task"
            left = [index for index, state in ends.items() if state != "completed"]
            request = replace(request, array=request.array.only(left or ends))
        self.requests[job_id] = request
        if old in self.released:
            self.released.add(job_id)

    def _check_locked(self, end):
        """No copy that is waiting, or still on its way, could take the run lock of a job that has ended."""
        for site in self._sites.values():
            for copy in site.late + [job.submission for job in site.scheduler.jobs if not job.over]:
                folder = site.spool.folders[copy.uid]
                assert copy.job_id != end["job_id"] or folder.lock or None in folder.closed, (end, copy)

    def _check_array(self, scripts, end):
        about = end, scripts
        assert not any(script.running for script in scripts), about
        assert end["state"] != "completed" or all(script.end == 0 for script in scripts), about
        assert end["state"] != "rejected" or not any(script.starts for script in scripts), about

    def _check_end(self, job_id, index, changes):
        end, script = changes[-1], self.scripts[job_id, index]
        about, retry = (end, script), self.requests[job_id].retry
        assert not script.running, about
        assert bool(script.starts) == any(event["state"] == "running" for event in changes), about
        announced = {event["attempt"] for event in changes if event["state"] == "running"}
        assert announced >= script.attempts, f"an attempt was not announced: {changes}"
        assert end.get("attempt", 0) <= 1 + script.requeues + script.retries + bool(retry), about
        match end["state"]:
            case "completed":
                assert script.end == 0, about
            case "cancelled":
                assert self.cancelled & {(job_id, index), (job_id, None)}, about
            case "rejected":
                assert job_id in self.refused and not script.starts, about
            case "lost":
                assert script.end == "node failed" or script.dropped or self._gave_up(job_id), about
            case "failed" if script.starts:
                assert script.cause in (None, end["reason"]) or end["reason"] == "signal", about
                cut_short = script.end == "node failed" or (script.end == "requeued" and script.dropped)
                if retry and not self.cancelled & {(job_id, index), (job_id, None)}:
                    spent = script.retries == retry.max or job_id in self.refused or self._gave_up(job_id)
                    assert spent or script.end != 3 or script.dropped, f"it was not retried: {about}"
                assert cut_short or script.end == end.get("exit_code") != 0, about
            case "failed":
                # A task fails without a start if the scheduler refuses the piece that it is in.
                assert self._gave_up(job_id) or (index is not None and job_id in self.refused), about

    def _gave_up(self, job_id):
        """Whether the broker holds the run lock, so that the job can never start."""
        return any(folder.lock == BROKER for folder in self._folders(job_id))

    def _folders(self, job_id):
        folders = [site.spool.folders.get(uid) for site in self._sites.values() for uid in self._uids[job_id]]
        return [folder for folder in folders if folder]
