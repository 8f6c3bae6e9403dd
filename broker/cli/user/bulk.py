"""Cancelling, holding, releasing or rerunning by filter: count, ask, and then act."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from broker.cli import terminal
from broker.cli.arguments.options import UsageError
from broker.cli.render import describe, output
from broker.cli.render.progress import progress
from broker.config import ALL_TENANTS
from broker.messages.replies import BulkResult
from broker.messages.requests import Action, Filter
from broker.messages.states import Code, Refusal

if TYPE_CHECKING:
    from broker.client import Client

_SHOWN_REFUSALS = 20


def wanted(job_ids: Sequence[str], filters: Sequence[Filter], everything: bool) -> bool:
    """Whether the jobs are chosen by filter, rather than by id."""
    filtered = everything or list(filters) != [Filter()]
    if filtered == bool(job_ids):
        raise UsageError("give either job ids, or filters such as --label and --state, or --all")
    return filtered


def by_labels(client: "Client", filters: Sequence[Filter]) -> bool:
    """Whether one tenant's jobs are chosen by their labels alone, which a script may do without --yes."""
    labels = filters[0].labels
    return bool(labels) and list(filters) == [Filter(labels=labels)] and client.tenant != ALL_TENANTS


def can_ask() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


async def confirmed(
    client: "Client", action: Action, filters: Sequence[Filter], yes: bool
) -> tuple[list[Filter], int]:
    """Count the jobs and ask. The filters that come back leave out any job that is submitted afterwards."""
    counts = [await client.count(one, action=action) for one in filters]
    states = sum((Counter(count.states) for count in counts), Counter[str]())
    if total := states.total():
        whose = "all tenants" if client.tenant == ALL_TENANTS else f"the tenant {client.tenant}"
        what = f"{action} {_jobs(total)} of {whose} ({describe.counts(states).plain})"
        if not yes and not can_ask():
            raise Refusal(Code.CONFLICT, f"this would {what}; add --yes to do it")
        if not yes and not await terminal.agrees(f"{what[0].upper()}{what[1:]}? [y/N] "):
            raise Refusal(Code.CONFLICT, "nothing was done")
    return [replace(one, until=count.until) for one, count in zip(filters, counts, strict=True)], total


async def act(
    client: "Client",
    action: Action,
    filters: Sequence[Filter],
    total: int,
    json: bool,
    changes: Mapping[str, Any] | None = None,
) -> int:
    """Returns the exit status."""
    result = BulkResult(done=0, skipped=0)
    with progress(action, total, wanted=not json) as bar:

        def add(piece: BulkResult) -> None:
            result.done, result.skipped = result.done + piece.done, result.skipped + piece.skipped
            result.refusals += piece.refusals
            bar.done = min(total, result.done + result.skipped)

        try:
            for one in filters if total else ():
                await client.bulk(action, one, changes=changes, on_piece=add)
        except BaseException:
            output.note(f"stopped after {_jobs(result.done)}; the same command goes on from there")
            raise
    if json:
        output.print_json(result)
    else:
        output.say(f"{action} recorded for {_jobs(result.done)}")
        for refusal in result.refusals[:_SHOWN_REFUSALS]:
            output.note(f"skipped {refusal.tenant}/{refusal.job_id}: {refusal.message}")
        if result.skipped > _SHOWN_REFUSALS:
            output.note(f"skipped {_jobs(result.skipped)} in all")
    return int(result.skipped > 0)


def _jobs(count: int) -> str:
    return f"{count:,} job{'s' * (count != 1)}"
