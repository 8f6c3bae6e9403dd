"""States, events and quantities, in words for people."""

from collections.abc import Mapping
from datetime import UTC, datetime

import msgspec
from rich.text import Text

from broker.cli.render import output
from broker.cli.render.output import Cell
from broker.messages import units
from broker.messages.events import (
    BudgetAlert,
    ClusterDrained,
    ClusterHealth,
    Event,
    JobState,
    JobStuck,
    JobUpdated,
    JobUsage,
    NodeChanged,
    Refused,
    StateFields,
    TaskState,
    TenantPaused,
)
from broker.messages.operations import Restriction
from broker.messages.records import Usage
from broker.messages.replies import JobStatus

_WORDS_BY_STYLE = {
    "green": "completed up free open now",
    "cyan": "running collecting partly_used full",
    "yellow": "queued held suspended waiting staging later reserved stopped disabled load_alarm unknown",
    "red": "failed rejected lost refused stuck down login_needed never",
    "magenta": "cancelled offline",
}
_STYLES = {word: style for style, words in _WORDS_BY_STYLE.items() for word in words.split()}


def state(word: str) -> Text:
    """Return the state of a job, node, queue or cluster, or an answer of `explain`, in its colour."""
    return output.text(word, _STYLES.get(word, ""))


def counts(by_state: Mapping[str, int] | None) -> Text:
    parts = (output.text(f"{n:,} {word}", _STYLES.get(word, "")) for word, n in (by_state or {}).items() if n)
    return Text(", ").join(parts)


def one_line(message: str | None) -> str:
    """Join the lines of a message, such as a scheduler's, so that it fits in a cell."""
    return " ".join((message or "").split())


def pairs(labels: Mapping[str, object]) -> str:
    return " ".join(f"{key}={value}" for key, value in labels.items())


def time(moment: datetime | None) -> str | None:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}" if moment else None


def span(seconds: float | None) -> str | None:
    return None if seconds is None else units.format_duration(max(0, round(seconds)))


def age(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    unit, length = next(pair for pair in (("h", 3600), ("min", 60), ("s", 0)) if abs(seconds) >= 2 * pair[1])
    return f"{max(0, seconds) / (length or 1):.0f} {unit} ago"


def size(amount: float | None) -> str | None:
    if amount is None:
        return None
    power = min(max(int(amount).bit_length() - 1, 0) // 10, 5)
    return f"{amount / 1024**power:.1f}".removesuffix(".0") + "BKMGTP"[power]


def bar(used: float, total: float, width: int = 10) -> Text:
    """Return a bar that is full only when everything is used, and empty only when nothing is."""
    filled = width if used >= total else min(max(round(width * used / total), used > 0), width - 1)
    full, empty = "#-" if output.out.options.ascii_only else "█░"
    return Text.assemble((full * filled, "cyan"), (empty * (width - filled), "bright_black"))


def elapsed(job: JobStatus) -> str | None:
    started = job.record and job.record.started_at
    if job.usage and job.usage.elapsed_seconds is not None and not job.tasks:
        return span(job.usage.elapsed_seconds)
    if not job.record or not started:
        return None
    ended = job.record.ended_at or (job.time if job.state.final else datetime.now(UTC))
    return span((ended - started).total_seconds())


def usage(used: Usage | None) -> str:
    if used is None:
        return ""
    figures = {
        "elapsed": span(used.elapsed_seconds),
        "CPU time": span(used.cpu_seconds),
        "peak memory": size(used.rss_bytes.peak if used.rss_bytes else None),
        "energy": used.energy_joules and f"{used.energy_joules:,.0f} J",
    }
    return ", ".join(f"{name} {figure}" for name, figure in figures.items() if figure)


def result(run: StateFields) -> str | None:
    """Return the script's result value as JSON, or why it has none although it wrote one."""
    return run.result_error if run.result is None else msgspec.json.encode(run.result).decode()


def detail(run: StateFields) -> str:
    """Return the details to show beside the state of a job or task."""
    parts = []
    if run.exit_code and str(run.exit_code) not in (run.message or "").split():
        parts.append(f"exit code {run.exit_code}")
    if run.reason and run.reason != "exit_code":
        parts.append(f"signal {run.signal}" if run.reason == "signal" and run.signal else run.reason)
    if run.attempt > 1:
        parts.append(f"attempt {run.attempt}")
    if isinstance(run, JobState | JobStatus):
        if isinstance(run, JobStatus) or run.state.final:  # Earlier events' counts are soon out of date.
            parts.append(counts(run.tasks).plain)
        parts.append((run.outputs and run.outputs.error) or "")
    if isinstance(run, JobStatus) and not run.state.final:
        parts.append("being cancelled" if run.cancel_requested else "")
        parts.append((run.record and run.record.pending_reason) or "")
    parts.append(one_line(run.message))
    return "; ".join(dict.fromkeys(filter(None, parts)))


def state_with_detail(run: StateFields) -> Text:
    details = detail(run)
    return Text.assemble(state(run.state), output.text(details and f": {details}"))


def restriction(given: Restriction) -> str:
    return f"since {time(given.since)}" + f": {given.reason}" * bool(given.reason)


def event(happened: Event) -> tuple[Cell, Text, Cell, Cell]:
    """Return an event's cells: its subject, what happened, the cluster, and the details."""
    match happened:
        case JobState():
            details = (detail(happened), one_line(happened.placement) if happened.state == "queued" else None)
            return happened.job_id, state(happened.state), happened.cluster, "; ".join(filter(None, details))
        case TaskState():
            task = f"{happened.job_id}[{happened.index}]"
            return task, state(happened.state), happened.cluster, detail(happened)
        case JobUsage():
            return happened.job_id, state("usage"), happened.cluster, usage(happened.usage)
        case JobUpdated():
            changes = msgspec.to_builtins(happened.changes)
            resources = changes.pop("resources", {})
            return happened.job_id, state("updated"), happened.cluster, pairs(changes | resources)
        case JobStuck():
            return happened.job_id, state("stuck"), happened.cluster, one_line(happened.message)
        case Refused():
            return (
                happened.job_id or "-",
                state("refused"),
                None,
                f"{happened.request}: {one_line(happened.message)}",
            )
        case TenantPaused():
            return "tenant", state("paused" if happened.paused else "resumed"), None, happened.reason
        case BudgetAlert():
            figures = (
                f"{happened.used:,.1f} used and {happened.reserved:,.1f} reserved of {happened.limit:,.1f}"
            )
            return "tenant", state("budget"), None, f"{happened.percent}% of {happened.resource}: {figures}"
        case ClusterDrained():
            return (
                "cluster",
                state("drained" if happened.drained else "resumed"),
                happened.cluster,
                happened.reason,
            )
        case ClusterHealth():
            problem = one_line(happened.cause or happened.warning)
            return f"site {happened.site}", state(happened.health), happened.cluster, problem
        case NodeChanged():
            return f"node {happened.node}", state(happened.state), happened.cluster, one_line(happened.note)
