"""What a job counts for in its tenant's budget, and which jobs a budget has room for."""

import math
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from broker.config import Budget
from broker.jobs.model import Attempt, JobRecord, Progress
from broker.messages import units
from broker.messages.job import Resources
from broker.messages.operations import Balance, BudgetStatus, Period, Resource

HOUR = 3600
RESOURCES: tuple[Resource, ...] = ("core_hours", "gpu_hours")
WARNING_PERCENT = 80
_WORDS = {"core_hours": "core-hours", "gpu_hours": "GPU-hours"}
_MONTHS = {"month": 1, "quarter": 3, "year": 12}
# Sums of floats are not exact, and a job that uses up the budget exactly must still fit.
_SLACK = 1e-9


class Size(NamedTuple):
    """What a job asks for. For an array, the first three are those of each task."""

    cpus: float
    gpus: float
    walltime: int | None = None
    tasks: int = 1


class Charge(NamedTuple):
    """Core-seconds and GPU-seconds, in the order of RESOURCES."""

    core: float = 0
    gpu: float = 0


def size_of(resources: Resources | None, tasks: int) -> Size:
    """Work out the size from the request's own fields, for a cluster whose inventory does not tell it."""
    asked = resources or Resources()
    nodes = asked.nodes or 1
    cpus = (asked.tasks or nodes * (asked.tasks_per_node or 1)) * (asked.cpus_per_task or 1)
    walltime = units.parse_duration(asked.walltime) if asked.walltime else None
    return Size(cpus, nodes * (asked.gpus or 0), walltime, tasks)


def period(per: Period, now: float) -> tuple[datetime, datetime]:
    """The start and end of the period. Periods follow the calendar in UTC, and a week starts on Monday."""
    today = datetime.fromtimestamp(now, UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    if per in ("day", "week"):
        start = today - timedelta(days=today.weekday() if per == "week" else 0)
        return start, start + timedelta(days=7 if per == "week" else 1)
    first = (today.month - 1) // _MONTHS[per] * _MONTHS[per]
    years, month = divmod(first + _MONTHS[per], 12)
    return today.replace(month=first + 1, day=1), datetime(today.year + years, month + 1, 1, tzinfo=UTC)


def _elapsed(attempt: Attempt, run: Progress, now: float) -> float:
    if attempt.usage and attempt.usage.elapsed_seconds is not None:
        return attempt.usage.elapsed_seconds
    if attempt.started_at is None:
        return 0
    end = attempt.exit.time if attempt.exit else run.time if attempt.outcome else now
    return max(0, end - attempt.started_at)


def _as_it_stands(job: JobRecord, run: Progress, asked: Size) -> Size:
    """The run's present size. The scheduler's figures come first, as a site may give more than was asked."""
    attempt = run.latest
    record = (attempt.record if attempt and not attempt.outcome else None) or job.record
    shown = Size(record.cpus or 0, record.gpus or 0, record.walltime_seconds) if record else Size(0, 0)
    walltime = shown.walltime or asked.walltime
    if run.raised and run.raised.walltime:
        walltime = max(walltime or 0, units.parse_duration(run.raised.walltime))
    return Size(shown.cpus or asked.cpus, shown.gpus or asked.gpus, walltime)


def charge(
    job: JobRecord, runs: Iterable[Progress], asked: Size, now: float, *, waits: bool = False
) -> Charge:
    """What the job has used, and may still use unless it `waits` for the budget or for an operator.

    A run without a time limit counts as its elapsed time, rounded up to the next whole hour.
    """
    core = gpu = 0.0
    for run in runs:
        size = _as_it_stands(job, run, asked)
        seconds = sum(_elapsed(attempt, run, now) for attempt in run.attempts if attempt.outcome)
        live = run.latest if run.latest and not run.latest.outcome else None
        if live or not (run.outcome or waits):
            hours_begun = (_elapsed(live, run, now) if live else 0) // HOUR + 1
            # An array has no tasks until it is submitted, so the job stands for them all.
            seconds += (size.walltime or hours_begun * HOUR) * (asked.tasks if run is job else 1)
        core, gpu = core + size.cpus * seconds, gpu + size.gpus * seconds
    return Charge(core, gpu)


def status(budget: Budget, now: float, used: Charge, reserved: Charge) -> BudgetStatus:
    since, until = period(budget.per, now)
    found = BudgetStatus(per=budget.per, since=since, until=until)
    for resource, spent, promised in zip(RESOURCES, used, reserved, strict=True):
        if (limit := getattr(budget, resource)) is not None:
            setattr(found, resource, Balance(limit=limit, used=spent / HOUR, reserved=promised / HOUR))
    return found


def balances(budget: BudgetStatus) -> Iterator[tuple[int, Resource, Balance]]:
    """Each resource that is limited, with its position in a Charge."""
    for position, resource in enumerate(RESOURCES):
        if balance := getattr(budget, resource):
            yield position, resource, balance


class Decision(NamedTuple):
    approved: list[int]
    refused: dict[int, str]  # Why each of the others waits. The words do not change as the balance does.
    exhausted: set[Resource]  # A job waits for these, although it would fit if nothing had been spent.


def decide(budget: BudgetStatus, wanted: Mapping[int, Charge]) -> Decision:
    """Approve each job that fits, in order, and add it to `budget`. A smaller job may pass a larger one."""
    decision, limited = Decision([], {}, set()), list(balances(budget))
    for pk, needs in wanted.items():
        for position, resource, balance in limited:
            hours = needs[position] / HOUR
            if hours > 0 and balance.used + balance.reserved + hours > balance.limit * (1 + _SLACK):
                decision.refused[pk] = _why(budget, resource, hours, balance.limit)
                decision.exhausted.update([resource] if hours <= balance.limit else [])
                break
        else:
            decision.approved.append(pk)
            for position, _, balance in limited:
                balance.reserved += needs[position] / HOUR
    return decision


def _why(budget: BudgetStatus, resource: Resource, hours: float, limit: float) -> str:
    needs, whole = f"it may use {_figure(hours)} {_WORDS[resource]}", f"{_figure(limit)} a {budget.per}"
    if hours > limit:
        return f"over the tenant's budget: {needs}, and the whole budget is {whole}; lower its `resources`"
    turn = f"it waits until other jobs leave enough, or until {budget.until:%Y-%m-%d} UTC"
    return f"over the tenant's budget: {needs}, which is more than is left of {whole}; {turn}"


def _figure(hours: float) -> str:
    return f"{math.ceil(hours * 100) / 100:,.2f}".rstrip("0").rstrip(".")


def thresholds(balance: Balance, exhausted: bool) -> list[int]:
    """The percentages that have been reached."""
    counted = (balance.used + balance.reserved) * (1 + _SLACK)
    reached = {percent for percent in (WARNING_PERCENT, 100) if 0 < counted >= balance.limit * percent / 100}
    return sorted(reached | ({100} if exhausted else set()))
