"""What operators set and read: drains and pauses, budgets, and the audit trail."""

from typing import Annotated, Any, Literal

from broker.messages.fields import Open, Time, doc

Period = Literal["day", "week", "month", "quarter", "year"]
Resource = Literal["core_hours", "gpu_hours"]
Via = Literal["amqp", "http", "database"]


class Restriction(Open, kw_only=True):
    """The drain of a cluster, or the pause of a tenant."""

    since: Annotated[Time, doc("When it began.")]
    reason: Annotated[str | None, doc("The operator's reason.")] = None
    move: Annotated[bool, doc("For a drain: whether jobs that can run elsewhere are moved.")] = False


class Balance(Open, kw_only=True):
    """One resource of a budget, in hours."""

    limit: Annotated[float, doc("The budget for one period.")]
    used: Annotated[float, doc("What the jobs that ended in this period have used.")]
    reserved: Annotated[float, doc("What unfinished jobs have used, and may still use.")]


class BudgetStatus(Open, kw_only=True):
    """A tenant's budget in the present period."""

    per: Annotated[Period, doc("The length of a period.")]
    since: Annotated[Time, doc("When this period began.")]
    until: Annotated[Time, doc("When the next begins.")]
    core_hours: Annotated[Balance | None, doc("The core-hours, if they are limited.")] = None
    gpu_hours: Annotated[Balance | None, doc("The GPU-hours, if they are limited.")] = None
    alert: Annotated[int | None, doc("The highest `percent` announced in this period.")] = None


class TenantInfo(Open, kw_only=True):
    """One tenant."""

    tenant: Annotated[str, doc("The tenant's name.")]
    jobs: Annotated[dict[str, int], doc("Its unfinished jobs, by state.")] = {}
    pause: Annotated[Restriction | None, doc("Its pause, if it is paused.")] = None
    budget: Annotated[BudgetStatus | None, doc("Its budget, if it has one.")] = None


class JobRefusal(Open, kw_only=True):
    """Why a `bulk` request passed over one job."""

    tenant: Annotated[str, doc("The job's tenant.")]
    job_id: Annotated[str, doc("The job.")]
    code: Annotated[str, doc("As in an `error` reply.")]
    message: Annotated[str, doc("The cause.")]


class AuditEntry(Open, kw_only=True):
    """One request that was to change something, with who sent it and how it was answered."""

    time: Annotated[Time, doc("When it was recorded.")]
    tenant: Annotated[str, doc("The tenant that it was about, or `_` for all or none.")]
    user: Annotated[str | None, doc("The RabbitMQ login, a JWT's `sub`, or the start of a token's hash.")] = (
        None
    )
    via: Annotated[Via, doc("How it came. `give-up` writes straight to the `database`.")]
    operator: Annotated[bool, doc("Whether the sender acted as an operator.")] = False
    request: Annotated[dict[str, Any], doc("The request, or as much of it as could be read.")]
    jobs: Annotated[int | None, doc("For a request about many jobs: how many it acted on.")] = None
    code: Annotated[str | None, doc("If it was refused: the error's code.")] = None
    message: Annotated[str | None, doc("If it was refused: the error's message.")] = None
