"""Recording submits. An equal job under a known id is that job, and another is a conflict."""

import secrets
import time
from collections.abc import Callable, Sequence

import sqlalchemy as sa

from broker.config import Config, Site
from broker.consumers.envelope import Envelope
from broker.messages.job import Job
from broker.messages.requests import Submit
from broker.messages.states import Code, Refusal, State
from broker.rules import views
from broker.rules.lifecycle import Lifecycle
from broker.rules.tracked import PLANNER, UID_LENGTH, Phase, Tracked
from broker.store import jobs, outbox

# Raises a Refusal if the site's scheduler could not take the job.
Vet = Callable[[Site, Job], object]


def check_rights(config: Config, tenant_name: str, job: Job) -> None:
    """Raise a Refusal if the job names a cluster or store that the tenant cannot use."""
    tenant = config.tenant(tenant_name)
    assert tenant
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


def record(db: sa.Connection, config: Config, vet: Vet, batch: Sequence[tuple[Envelope, Submit]]) -> None:
    """Store the new jobs with their first events, and give each envelope its reply."""
    life, now = Lifecycle(time.time), time.time()
    arrivals: dict[jobs.Key, jobs.Arrival] = {}
    refusals: dict[Envelope, Refusal] = {}
    digests = [request.job.digest() for _, request in batch]
    for position, ((envelope, request), digest) in enumerate(zip(batch, digests, strict=True)):
        key = envelope.tenant, request.job_id
        if key in arrivals:
            continue
        try:
            # A microsecond apart, so that jobs are sent and listed in the order in which they came.
            job = _track(config, vet, envelope, request, now + position / 1e6)
        except Refusal as refusal:
            refusals[envelope] = refusal
        else:
            life.accept(job)
            arrivals[key] = jobs.Arrival(job, request.job, digest)
    added = {(job.tenant, job.job_id): job for job in jobs.add(db, list(arrivals.values()))}
    outbox.add(db, outbox.rows((job, event) for job, event in life.journal.events if job and job.pk))

    repeats = {(envelope.tenant, request.job_id) for envelope, request in batch} - added.keys()
    known = jobs.find_with_digests(db, repeats) | {
        key: (job, arrivals[key].digest) for key, job in added.items()
    }
    for (envelope, request), digest in zip(batch, digests, strict=True):
        key = envelope.tenant, request.job_id
        # A repeat gets its job even if the settings would refuse it by now.
        if key in known and known[key][1] == digest:
            envelope.reply = views.status(known[key][0])
        else:
            conflict = Refusal(Code.CONFLICT, f"`job_id` {request.job_id} is taken by a different job")
            envelope.refuse(refusals.get(envelope, conflict))


def _track(config: Config, vet: Vet, envelope: Envelope, request: Submit, now: float) -> Tracked:
    spec, site = request.job, None
    check_rights(config, envelope.tenant, spec)
    if spec.cluster:
        site = config.site(envelope.tenant, spec.cluster)
        vet(site, spec)
    return Tracked(
        uid=secrets.token_hex(UID_LENGTH // 2),
        tenant=envelope.tenant,
        job_id=request.job_id,
        name=spec.name,
        labels=spec.labels,
        accepted_at=now,
        traceparent=envelope.traceparent,
        has_inputs=bool(spec.inputs),
        has_outputs=bool(spec.outputs),
        weight=len(envelope.message.body),
        state=State.ACCEPTED,
        phase=Phase.NEW,
        site=site.name if site and not spec.after else PLANNER,
        cluster=spec.cluster,
    )
