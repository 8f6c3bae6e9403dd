"""Recording a batch of requests and its refusals in one transaction."""

import time
from collections.abc import Sequence

import sqlalchemy as sa
import structlog

from broker.amqp import codec
from broker.api import controls, submits
from broker.config import Config
from broker.consumers.delivery import Delivery, short
from broker.database import outbox
from broker.database.engine import Database, DatabaseUnavailable
from broker.jobs import views
from broker.messages.events import Refused
from broker.messages.replies import Error
from broker.messages.requests import Control, Submit
from broker.messages.states import Code, Refusal

log = structlog.get_logger()


class Recorder:
    def __init__(self, config: Config, database: Database, validate: submits.Validator) -> None:
        self._config, self._database, self._validate = config, database, validate

    async def record(self, batch: Sequence[Delivery]) -> None:
        """Give each envelope its reply. Raises StoreUnavailable."""
        try:
            await self._database.write(self._record, batch)
        except DatabaseUnavailable:
            raise
        except Exception:
            # A request that trips the broker must not take the others along, or come back for ever.
            if len(batch) > 1:
                for delivery in batch:
                    await self.record([delivery])
            elif (delivery := batch[0]).request:
                give_up(delivery)
                await self.record(batch)

    def _record(self, db: sa.Connection, batch: Sequence[Delivery]) -> None:
        if new_jobs := [(e, e.request) for e in batch if isinstance(e.request, Submit)]:
            submits.record(db, self._config, self._validate, new_jobs)
        if new_controls := [(e, e.request) for e in batch if isinstance(e.request, Control)]:
            controls.record(db, self._config, new_controls)
        # A stranger must not be able to put events before a tenant's subscribers.
        refused = [
            (e, e.reply) for e in batch if isinstance(e.reply, Error) and e.trusted and e.lane != "query"
        ]
        rows = outbox.rows((None, _refused(delivery, error)) for delivery, error in refused)
        for row, (delivery, _) in zip(rows, refused, strict=True):
            row["traceparent"] = delivery.traceparent
        outbox.add(db, rows)


def give_up(delivery: Delivery) -> None:
    """To be called while handling the exception that a request caused."""
    log.exception("could not handle a request", tenant=delivery.tenant, type=delivery.kind)
    delivery.refuse(
        Refusal(Code.UNAVAILABLE, "the broker failed on this request; it is among the dead letters")
    )
    delivery.request, delivery.dead = None, True


def _refused(delivery: Delivery, error: Error) -> Refused:
    request = delivery.request
    return Refused(
        tenant=delivery.tenant,
        time=views.moment(time.time()),
        request=delivery.kind,
        job_id=getattr(request, "job_id", None) if request else _named_job(delivery),
        request_id=getattr(request, "request_id", None),
        correlation_id=short(delivery.properties.correlation_id),
        code=error.code,
        message=error.message,
    )


def _named_job(delivery: Delivery) -> str | None:
    job_id = codec.named_job(delivery.message.body, delivery.encoding)
    return job_id and job_id.replace("\0", "\ufffd")  # PostgreSQL keeps no NUL in text
