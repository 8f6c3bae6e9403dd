"""Counting, tracing and logging a request that has been answered, in the same way for every front end."""

import time

import structlog

from broker import metrics, tracing
from broker.messages.replies import Error, Reply

log = structlog.get_logger()


def report(
    kind: str,
    tenant: str,
    job: str | None,
    reply: Reply | None,
    received: float,
    trace: str | None,
    log_refusal: bool,
    known_tenant: bool = True,
) -> None:
    """`received` is on the monotonic clock.

    `kind` and `tenant` become a metric's labels. So `kind` must be a known type, and `known_tenant` must be
    false for a name that has not been checked.
    """
    error = reply if isinstance(reply, Error) else None
    metrics.REQUESTS.labels(kind, error.code if error else "ok", tenant if known_tenant else "").inc()
    seconds = time.monotonic() - received
    metrics.REQUEST_SECONDS.labels(kind).observe(seconds)
    if trace:
        now, cause = time.time(), error.message if error else None
        tracing.record(f"request {kind}", trace, now - seconds, now, cause, tenant=tenant, job=job)
    if error and log_refusal:
        log.info("request refused", tenant=tenant, job=job, type=kind, code=error.code, cause=error.message)
