"""Recording reruns. Each makes all its new jobs or none, as ordinary submits under derived ids."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa
from more_itertools import chunked
from msgspec.structs import replace

from broker.api import queries, submits
from broker.api.calls import Command, Recorded, error
from broker.api.controls import claim
from broker.config import Config
from broker.database import controls, endings, jobs, sql
from broker.database import reruns as rerun_rows
from broker.jobs import reruns, views
from broker.jobs.model import JobRecord
from broker.jobs.restoring import LOST_REQUEST
from broker.messages.job import After, Changes, Job
from broker.messages.replies import Jobs
from broker.messages.requests import MAX_PAGE, Rerun, Submit
from broker.messages.states import Code, Refusal, State

# For so many seconds after a job's end, the planner may not yet have cancelled all its descendants.
_SETTLING = 60
# The requests of possible descendants are read this many at a time, to bound memory.
_REQUESTS_AT_ONCE = 50


class Chosen(NamedTuple):
    """The jobs that a request selects, by id."""

    own: dict[str, JobRecord]  # These are rerun for their own failure, not a parent's.
    cancelled: dict[str, JobRecord]  # A parent's end cancelled these, so they are rerun only after it.


def record(
    db: sa.Connection, config: Config, validate: submits.Validator, command: Command, request: Rerun
) -> Recorded:
    tenant = command.caller.tenant
    lock(db, tenant)
    key, fresh, repeat = claim(
        db, command, request.request_id and f"rerun {request.job_id} {request.request_id}"
    )
    if key and repeat:
        return Recorded(_reply(db, tenant, rerun_rows.made_by(db, tenant, key)))
    try:
        new_ids = make(db, config, validate, command, _chosen(db, tenant, request), request.changes, key)
    except Refusal as refusal:
        controls.forget(db, fresh)  # A refused request may be sent again under its id.
        return Recorded(error(refusal))
    return Recorded(_reply(db, tenant, list(new_ids.values())), [(tenant, old) for old in new_ids])


def make(
    db: sa.Connection,
    config: Config,
    validate: submits.Validator,
    command: Command,
    chosen: Chosen,
    changes: Changes | None,
    key: str | None = None,
) -> dict[str, str]:
    """Make all the reruns, or raise a Refusal and make none. Returns each new id by the old one.

    The caller must hold the tenant's `lock`, from before it chose the jobs.
    """
    tenant = command.caller.tenant
    made = _Plan(db, config, validate, tenant, changes).new_jobs(chosen)
    _check(db, config, validate, tenant, made)
    new_ids = {old.job_id: submit.job_id for old, submit in made}
    batch = [(replace(command, request=submit, size=old.weight), submit) for old, submit in made]
    if batch:
        submits.record(db, config, validate, batch, {new: old for old, new in new_ids.items()})
    rerun_rows.add(db, tenant, new_ids, key)
    return new_ids


def lock(db: sa.Connection, tenant: str) -> None:
    sql.lock(db, f"rerun {tenant}")


def among(found: Sequence[JobRecord]) -> Chosen:
    own = {job.job_id: job for job in found if not reruns.ended_for_parent(job)}
    return Chosen(own, {job.job_id: job for job in found if job.job_id not in own})


def _chosen(db: sa.Connection, tenant: str, request: Rerun) -> Chosen:
    if request.job_id is None:
        found = rerun_rows.not_completed(db, tenant, request.labels)
        return among([job for job in found if not reruns.is_lost(job)])
    job, _ = queries.find(db, tenant, request.job_id)
    reruns.check_named(job, rerun_rows.of(db, tenant, [job.job_id]).get(job.job_id), request.force)
    return Chosen({job.job_id: job}, {})


def _reply(db: sa.Connection, tenant: str, job_ids: Sequence[str]) -> Jobs:
    found = jobs.find(db, [(tenant, job_id) for job_id in sorted(job_ids)[:MAX_PAGE]]).values()
    listed = sorted(found, key=lambda job: job.accepted_at, reverse=True)
    return Jobs(jobs=[views.status(job) for job in listed], matched=len(job_ids))


def _check(
    db: sa.Connection,
    config: Config,
    validate: submits.Validator,
    tenant: str,
    made: Sequence[tuple[JobRecord, Submit]],
) -> None:
    """Raise a Refusal unless every new job can be submitted.

    If a new id is already taken by an equal job, that is no conflict, because this same rerun made it before
    a restore.
    """
    known = jobs.find_with_digests(db, [(tenant, submit.job_id) for _, submit in made])
    for old, submit in made:
        try:
            submits.check(config, validate, tenant, submit.job)
        except Refusal as refusal:
            raise Refusal(refusal.code, f"the rerun of {old.job_id}: {refusal.message}") from None
        if (taken := known.get((tenant, submit.job_id))) and taken[1] not in (submit.job.digest(), ""):
            raise Refusal(Code.CONFLICT, f"the id {submit.job_id} is taken by a job that is not this rerun")


class _Plan:
    def __init__(
        self,
        db: sa.Connection,
        config: Config,
        validate: submits.Validator,
        tenant: str,
        changes: Changes | None,
    ) -> None:
        self._config, self._validate = config, validate
        self._db, self._tenant, self._changes = db, tenant, changes
        self._rerun_as: dict[str, str] = {}

    def new_jobs(self, chosen: Chosen) -> list[tuple[JobRecord, Submit]]:
        """Each old job with the submit of its rerun, in the order in which the old ones were accepted."""
        own, labelled = chosen
        if not own and not labelled:
            return []
        old = own | self._descendants(own, labelled)
        requests = jobs.requests(self._db, [job.pk for job in old.values()])
        for job in old.values():
            if requests.get(job.pk, LOST_REQUEST) == LOST_REQUEST:
                raise Refusal(Code.NOT_FOUND, f"the request of job {job.job_id} is no longer stored")
        parents = {edge.job_id for request in requests.values() for edge in request.after}
        self._rerun_as |= rerun_rows.chains(self._db, self._tenant, parents)
        self._rerun_as |= {job_id: reruns.next_id(job_id) for job_id in old}
        return [
            (
                job,
                Submit(
                    job_id=self._rerun_as[job.job_id],
                    job=self._remade(job, requests[job.pk], job.job_id in own),
                ),
            )
            for job in sorted(old.values(), key=lambda job: job.accepted_at)
        ]

    def _latest(self, job_id: str) -> str:
        while job_id in self._rerun_as:
            job_id = self._rerun_as[job_id]
        return job_id

    def _descendants(self, own: dict[str, JobRecord], labelled: dict[str, JobRecord]) -> dict[str, JobRecord]:
        db, tenant = self._db, self._tenant
        ends = [job.time for job in (*own.values(), *labelled.values())]
        # The waiting jobs are read first, or one that is cancelled between the two reads would be in neither.
        settling = max(ends) > time.time() - _SETTLING or endings.any_waiting(db)
        found = rerun_rows.waiting(db, tenant) if settling else []
        # The search starts early, because the workers that ended parent and child have different clocks.
        cancelled = rerun_rows.cancelled_since(db, tenant, min(ends) - _SETTLING)
        found += filter(reruns.ended_for_parent, cancelled)
        candidates = {job.job_id: job for job in found if job.job_id not in own}
        edges: dict[str, list[After]] = {}
        for some in chunked(candidates.values(), _REQUESTS_AT_ONCE):
            requests = jobs.requests(db, [job.pk for job in some])
            edges |= {job.job_id: requests[job.pk].after for job in some if job.pk in requests}
        parents = {edge.job_id for after in edges.values() for edge in after}
        self._rerun_as = rerun_rows.chains(db, tenant, parents)
        known = endings.states(db, [(tenant, job_id) for job_id in parents])
        states = {job_id: state for (_, job_id), state in known.items() if state.final}
        # A labelled job is also worth another try if the parent that cancelled it was rerun earlier.
        mended = [
            job_id
            for job_id in labelled
            if any(
                edge.job_id in self._rerun_as and reruns.unmet(edge, states.get(edge.job_id, State.CANCELLED))
                for edge in edges.get(job_id, ())
            )
        ]
        return {
            job_id: candidates[job_id]
            for job_id in reruns.descendants([*own, *mended], edges, states, self._latest)
        }

    def _throttle(self, job: JobRecord, submitted: Job) -> int | None:
        """The throttle that the job's directives gave it. It is unknown if its cluster has been removed."""
        site = next((one for one in self._config.sites(self._tenant) if one.cluster == job.cluster), None)
        return self._validate(site, job.current(submitted)) if site else None

    def _remade(self, job: JobRecord, submitted: Job, own: bool) -> Job:
        tasks = jobs.tasks_of(self._db, job.pk).values() if job.counts else ()
        try:
            request = reruns.remade(job, submitted, tasks, self._changes if own else None, self._latest)
        except ValueError as problem:
            raise Refusal(Code.INVALID, f"`changes`, for job {job.job_id}: {problem}") from None
        if request.array and not submitted.array:
            # A request's `array` replaces the whole directive, so it must repeat the directive's throttle.
            request.array.max_running = self._throttle(job, submitted)
        parents = {edge.job_id for edge in submitted.after} & self._rerun_as.keys()
        for number, item in enumerate(request.inputs):
            if (name := reruns.parent_in_key(item, self._tenant)) in parents:
                parent = jobs.find(self._db, [(self._tenant, name)])[self._tenant, name]
                if theirs := jobs.requests(self._db, [parent.pk]).get(parent.pk):
                    request.inputs[number] = reruns.following(
                        item, self._tenant, parent, theirs, self._latest(name)
                    )
        return request
