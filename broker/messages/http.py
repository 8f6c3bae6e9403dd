"""What only the HTTP API sends and takes, beside the requests and replies that it shares with AMQP."""

from typing import Annotated

from msgspec import Meta, Struct

from broker.messages.fields import Open, doc
from broker.messages.replies import Error, JobStatus

MAX_BATCH = 1000
MAX_WAIT = 300


class Results(Open):
    """The reply to a batch of submits."""

    results: Annotated[list[JobStatus | Error], doc("A `job` or an `error` for each, in the order sent.")]


class Identity(Open):
    """Who the token stands for."""

    tenant: Annotated[str, doc("The tenant that its calls are for, or `_` for all tenants.")]
    namespace: Annotated[str, doc("The broker's namespace.")]
    operator: Annotated[bool, doc("Whether it may act on other tenants' jobs.")]
    read_only: Annotated[bool, doc("Whether it may only ask.")]
    may_operate: Annotated[bool, doc("Whether it may drain, pause and read the audit trail.")] = False


class GetOptions(Struct):
    wait: Annotated[int, Meta(ge=0, le=MAX_WAIT), doc("Wait up to so many seconds for the job to end.")] = 0


class LogsOptions(Struct):
    follow: Annotated[bool, doc("Send pieces as server-sent events, until the job has ended.")] = False
