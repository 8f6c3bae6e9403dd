"""What a front end, such as the AMQP consumers, hands to the API."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from msgspec import Struct

from broker.messages.operations import Via
from broker.messages.replies import Error, JobStatus, Reply
from broker.messages.requests import Audited, Bulk, Cancel, Rerun, Submit
from broker.messages.states import Code, Refusal

T = TypeVar("T", bound=Struct)

# The reply to a request on which the broker's own code raised. The cause is in the log.
INTERNAL_ERROR = Error(code=Code.UNAVAILABLE, message="the broker failed on this request")


class Caller(Struct, frozen=True):
    """Who sent a request. The front end has already checked that they may act for the tenant."""

    tenant: str
    user: str | None = None
    operator: bool = False  # An operator may name any tenant, or `config.ALL_TENANTS`.
    read_only: bool = False
    via: Via = "amqp"


class NewJob(JobStatus, kw_only=True, tag="job"):
    """The reply to the submit that made the job. It is encoded like the reply to a repeat."""


class Unreadable(Struct, frozen=True):
    """Stands for a request that could not be decoded, so that its refusal is announced like any other."""

    type: str
    job_id: str | None
    error: Error


class Command(Struct, frozen=True):
    """A request that changes something, with what the transport knows about it."""

    caller: Caller
    request: Submit | Audited | Unreadable
    size: int = 0  # The size of the encoded request, in bytes.
    traceparent: str | None = None  # As `tracing.from_headers` gives it, with the `tracestate`.
    correlation_id: str | None = None
    # A transport that may deliver a message twice gives each a key. If a control request has no
    # `request_id`, it is ignored when it is redelivered and its key is already known.
    delivery_key: str | None = None
    redelivered: bool = False


def is_costly(request: object) -> bool:
    """Whether the request takes many statements, and so must be recorded in a transaction of its own.

    A batch of them could outlast the database's timeouts, and would fail in the same way each time it came.
    """
    return isinstance(request, Rerun | Bulk) or (isinstance(request, Cancel) and request.job_id is None)


class Recorded(Struct, frozen=True):
    """The reply to a command, with what the audit trail needs to know beyond that."""

    reply: Reply
    jobs: Sequence[tuple[str, str]] = ()  # The tenant and id of each job that it acted on.


class Sites(Protocol):
    """Reaches the worker that holds a site's lease, which alone may use the site's SSH connection."""

    async def ask(self, site: str, tenant: str, message: Struct, reply_type: type[T]) -> T:
        """Raises a Refusal if the holder refuses, or does not answer in time."""


def error(refusal: Refusal) -> Error:
    return Error(code=refusal.code, message=refusal.message)
