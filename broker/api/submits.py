"""Recording submits. Under a known id, an equal job is a repeat and a different job is a conflict."""

import time
from collections.abc import Callable, Mapping, Sequence

import sqlalchemy as sa

from broker.api.calls import Command, NewJob, error
from broker.config import Config, Site
from broker.database import jobs, outbox, restores, schema, sql, wakeups
from broker.jobs import restoring, views
from broker.jobs.lifecycle import Lifecycle
from broker.jobs.model import PLANNER, JobRecord
from broker.jobs.phases import Phase
from broker.messages.job import Job
from broker.messages.replies import JobStatus, Reply
from broker.messages.requests import Submit
from broker.messages.states import Code, Refusal, State

# Raises a Refusal if the site's scheduler could not take the job. Returns an array's throttle, which may
# come from a directive that only that scheduler can read.
Validator = Callable[[Site, Job], int | None]


def check_rights(config: Config, tenant_name: str, job: Job) -> None:
    """Raise a Refusal if the job names a cluster or store that the tenant cannot use."""
    tenant = config.tenant(tenant_name)
    if tenant is None:  # The settings have changed since the sender was checked.
        raise Refusal(Code.FORBIDDEN, f"there is no longer a tenant {tenant_name}")
    stores = [("job.inputs", item.store) for item in job.inputs] + [
        ("job.outputs", o.store) for o in job.outputs
    ]
    for kind, known, allowed, named in (
        ("cluster", config.clusters, tenant.clusters, [("job.cluster", job.cluster)]),
        ("store", config.stores, tenant.stores, stores),
    ):
        for field, name in named:
            if name is not None and name not in allowed:
                code = Code.FORBIDDEN if name in known else Code.INVALID
                choice = ", ".join(sorted(allowed)) or "none"
                raise Refusal(code, f"`{field}`: the tenant has no {kind} {name!r}; it has {choice}")
    if job.cluster and not job.selector.items() <= config.clusters[job.cluster].labels.items():
        raise Refusal(Code.INVALID, f"`job.selector`: the cluster {job.cluster} does not have these labels")


def check(config: Config, validate: Validator, tenant: str, job: Job) -> Site | None:
    """Raise a Refusal if the job could not be submitted. Returns its site, if it names a cluster."""
    check_rights(config, tenant, job)
    site = config.site(tenant, job.cluster) if job.cluster else None
    if site:
        validate(site, job)
    return site


def record(
    db: sa.Connection,
    config: Config,
    validate: Validator,
    batch: Sequence[tuple[Command, Submit]],
    reruns_of: Mapping[str, str] | None = None,
) -> list[Reply]:
    """Store the new jobs with their first events, and return the replies."""
    life, now = Lifecycle(time.time), time.time()
    # A restore sets all unfinished jobs aside. This shared lock makes it wait for these, so it misses none.
    recovery, database_id = restores.state(db, "share"), schema.database_id(db) or ""
    arrivals: dict[jobs.Key, jobs.Arrival] = {}
    refusals: dict[int, Refusal] = {}  # By position in the batch.
    digests = [request.job.digest() for _, request in batch]
    for position, ((command, request), digest) in enumerate(zip(batch, digests, strict=True)):
        key = command.caller.tenant, request.job_id
        if key in arrivals:
            continue
        try:
            # Jobs are accepted a microsecond apart, so that they are sent and listed in the order they came.
            job = _new_job(
                config,
                validate,
                command,
                request,
                database_id,
                now + position / 1e6,
                (reruns_of or {}).get(request.job_id),
            )
        except Refusal as refusal:
            refusals[position] = refusal
        else:
            life.accept(job)
            arrivals[key] = jobs.Arrival(job, request.job, digest)
    if recovery.number:
        _set_aside(db, recovery, [new.job for new in arrivals.values()])
    added = {(job.tenant, job.job_id): job for job in jobs.add(db, list(arrivals.values()))}
    accepted = [(job, event) for job, event in life.changes.events if job and job.pk]
    summaries = (
        restoring.summary(arrivals[job.tenant, job.job_id].digest, job.has_outputs or bool(job.retry))
        for job, _ in accepted
    )
    outbox.add(
        db, [row | {"request": text} for row, text in zip(outbox.rows(accepted), summaries, strict=True)]
    )

    repeats = {(command.caller.tenant, request.job_id) for command, request in batch} - added.keys()
    known = jobs.find_with_digests(db, repeats) | {
        key: (job, arrivals[key].digest) for key, job in added.items()
    }
    supplied, unanswered = [], set(added)
    replies: list[Reply] = []
    for position, ((command, request), digest) in enumerate(zip(batch, digests, strict=True)):
        key = command.caller.tenant, request.job_id
        # A repeat gets its job even if the settings would refuse it by now.
        # The digest is empty if a restore has lost it.
        if key in known and known[key][1] in (digest, ""):
            replies.append(views.status(known[key][0], kind=NewJob if key in unanswered else JobStatus))
            unanswered.discard(key)
            if recovery.number and key not in added:
                supplied.append(jobs.Arrival(known[key][0], request.job, digest))
        else:
            conflict = Refusal(Code.CONFLICT, f"`job_id` {request.job_id} is taken by a different job")
            replies.append(error(refusals.get(position, conflict)))
    restores.supply_requests(db, supplied)
    return replies


def _set_aside(db: sa.Connection, recovery: restores.Recovery, new: Sequence[JobRecord]) -> None:
    """After a restore, a job that seems new may have run. It waits until the spools have been read."""
    found = restores.findings(db, [job.uid for job in new])
    for job in new:
        if recovery.reconciling or job.uid in found:
            restoring.set_aside(job)
            sql.wake(db, wakeups.RESTORE)


def _new_job(
    config: Config,
    validate: Validator,
    command: Command,
    request: Submit,
    database_id: str,
    now: float,
    rerun_of: str | None,
) -> JobRecord:
    spec = request.job
    site = check(config, validate, command.caller.tenant, spec)
    job = JobRecord(
        uid=restoring.uid_for(database_id, command.caller.tenant, request.job_id),
        tenant=command.caller.tenant,
        job_id=request.job_id,
        name=spec.name,
        labels=spec.labels,
        accepted_at=now,
        traceparent=command.traceparent,
        has_inputs=spec.needs_staging,
        has_outputs=bool(spec.outputs),
        weight=command.size,
        state=State.ACCEPTED,
        phase=Phase.NEW,
        site=site.name if site and not spec.after else PLANNER,
        cluster=spec.cluster,
    )
    job.take_policy(spec, rerun_of)
    return job
