"""Recording a batch of requests and its refusals in one transaction."""

import time
from collections.abc import Sequence

import sqlalchemy as sa
import structlog

from broker.amqp import codec
from broker.api import controls, submits
from broker.config import Config
from broker.consumers.delivery import Envelope, short
from broker.database import outbox
from broker.database.engine import Database, StoreUnavailable
from broker.jobs import views
from broker.messages.events import Refused
from broker.messages.replies import Error
from broker.messages.requests import Control, Submit
from broker.messages.states import Code, Refusal

log = structlog.get_logger()


class Recorder:
    def __init__(self, config: Config, database: Database, vet: submits.Vet) -> None:
        self._config, self._database, self._vet = config, database, vet

    async def record(self, batch: Sequence[Envelope]) -> None:
        """Give each envelope its reply. Raises StoreUnavailable."""
        try:
            await self._database.write(self._record, batch)
        except StoreUnavailable:
            raise
        except Exception:
            # A request that trips the broker must not take the others along, or come back for ever.
            if len(batch) > 1:
                for envelope in batch:
                    await self.record([envelope])
            elif (envelope := batch[0]).request:
                give_up(envelope)
                await self.record(batch)

    def _record(self, db: sa.Connection, batch: Sequence[Envelope]) -> None:
        if new_jobs := [(e, e.request) for e in batch if isinstance(e.request, Submit)]:
            submits.record(db, self._config, self._vet, new_jobs)
        if new_controls := [(e, e.request) for e in batch if isinstance(e.request, Control)]:
            controls.record(db, self._config, new_controls)
        # A stranger must not be able to put events before a tenant's subscribers.
        refused = [
            (e, e.reply) for e in batch if isinstance(e.reply, Error) and e.trusted and e.lane != "query"
        ]
        rows = outbox.rows((None, _refused(envelope, error)) for envelope, error in refused)
        for row, (envelope, _) in zip(rows, refused, strict=True):
            row["traceparent"] = envelope.traceparent
        outbox.add(db, rows)


def give_up(envelope: Envelope) -> None:
    """To be called while handling the exception that a request caused."""
    log.exception("could not handle a request", tenant=envelope.tenant, type=envelope.kind)
    envelope.refuse(
        Refusal(Code.UNAVAILABLE, "the broker failed on this request; it is among the dead letters")
    )
    envelope.request, envelope.dead = None, True


def _refused(envelope: Envelope, error: Error) -> Refused:
    request = envelope.request
    return Refused(
        tenant=envelope.tenant,
        time=views.moment(time.time()),
        request=envelope.kind,
        job_id=getattr(request, "job_id", None) if request else _named_job(envelope),
        request_id=getattr(request, "request_id", None),
        correlation_id=short(envelope.properties.correlation_id),
        code=error.code,
        message=error.message,
    )


def _named_job(envelope: Envelope) -> str | None:
    job_id = codec.named_job(envelope.message.body, envelope.encoding)
    return job_id and job_id.replace("\0", "\ufffd")  # PostgreSQL keeps no NUL in text
