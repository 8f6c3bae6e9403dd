"""The options that choose jobs, which `list` shares with `cancel`, `hold`, `release` and `rerun`."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, NamedTuple

from cyclopts import Group, Parameter

from broker.cli.arguments import values
from broker.cli.arguments.descriptions import described
from broker.messages.requests import Filter
from broker.messages.states import State

GROUP = Group.create_ordered("Filters")


class _Window(NamedTuple):
    since: datetime | None
    until: datetime | None

    def within(self, other: "_Window") -> "_Window":
        return _Window(
            max(filter(None, (self.since, other.since)), default=None),
            min(filter(None, (self.until, other.until)), default=None),
        )


def _window(prefix: str, since: str | None, until: str | None) -> _Window:
    return _Window(values.moment(f"{prefix}since", since), values.moment(f"{prefix}until", until))


@Parameter(name="*", group=GROUP)
@dataclass(frozen=True, kw_only=True)
class FilterFlags:
    """
    Parameters
    ----------
    since
        Only from this time on, or in this last span, such as 2h. For a final state in --state, such as
        failed, the time of the end counts. Otherwise the time of acceptance does.
    until
        Only before this time, in the same way.
    """

    state: Annotated[values.States, described(Filter, "states")] = ()
    label: Annotated[values.Labels, described(Filter, "labels")] = ()
    name: Annotated[str | None, Parameter(metavar="NAME"), described(Filter, "name")] = None
    native_id: Annotated[str | None, Parameter(metavar="ID"), described(Filter, "native_id")] = None
    since: values.Moment = None
    until: values.Moment = None
    accepted_since: Annotated[values.Moment, described(Filter, "since")] = None
    accepted_until: Annotated[values.Moment, described(Filter, "until")] = None
    ended_since: Annotated[values.Moment, described(Filter, "ended_since")] = None
    ended_until: Annotated[values.Moment, described(Filter, "ended_until")] = None

    def filters(self, cluster: str | None) -> list[Filter]:
        """Return filters that share no job. "Failed since 9:00" means when a job failed, not when it came.

        Unfinished jobs come first, so that one which ends between two requests is not missed.
        """
        either = _window("--", self.since, self.until)
        accepted = _window("--accepted-", self.accepted_since, self.accepted_until)
        ended = _window("--ended-", self.ended_since, self.ended_until)
        states, labels = values.states(self.state), values.pairs("--label", self.label)
        final = [state for state in states if state.final] if any(either) else []
        rest = [state for state in states if state not in final]
        parts: list[tuple[list[State], _Window, _Window]] = []
        if rest or not final:
            parts.append((rest, accepted.within(either), ended))
        if final:
            parts.append((final, accepted, ended.within(either)))
        return [
            Filter(
                states=states,
                cluster=cluster,
                labels=labels,
                name=self.name,
                native_id=self.native_id,
                since=accepted.since,
                until=accepted.until,
                ended_since=ended.since,
                ended_until=ended.until,
            )
            for states, accepted, ended in parts
        ]


NONE = FilterFlags()
Cluster = Annotated[values.Cluster, Parameter(group=GROUP), described(Filter, "cluster")]
All = Annotated[bool, Parameter(name="--all", group=GROUP, help="Every job that this applies to.")]
Yes = Annotated[bool, Parameter(name=("--yes", "-y"), help="With filters: do not ask first.")]
