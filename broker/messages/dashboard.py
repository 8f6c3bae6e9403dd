"""What only the dashboard asks and is told. It ships with the worker, so these may change in any release."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from broker.messages.fields import Index, JobId, Open, ShortText, Time
from broker.messages.states import State


class Session(Open, kw_only=True):
    """Who is signed in. `GET /identity` says what they may do."""

    user: str | None
    tenants: list[str]  # The tenants that it may name in a call.


class Question(Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class GetActivity(Question):
    hours: Annotated[int, Meta(ge=1, le=24 * 30)] = 24


class Activity(Open, kw_only=True):
    """Jobs by state over time. Each list has an entry for each interval, and the last is not over yet."""

    start: Time
    interval_seconds: int
    ended: dict[str, list[int]]  # How many jobs ended in the interval, by final state.
    unfinished: list[int]  # How many had not ended when the interval did.
    current: dict[str, int]  # The unfinished jobs by their present state.


class GetAttention(Question):
    pass


class Problem(Open, kw_only=True):
    kind: str
    severity: Literal["error", "warning"]
    title: str
    detail: str | None = None
    tenant: str | None = None
    cluster: str | None = None
    job_id: str | None = None


class Attention(Open):
    problems: list[Problem]


class Search(Question):
    text: Annotated[ShortText, Meta(min_length=1)]


class Matches(Open):
    """The ids to pass to `list`."""

    job_ids: list[str]
    more: bool


class GetTimeline(Question):
    job_id: JobId
    index: Index | None = None


class Timeline(Open):
    """The latest changes of state of a job without those of its tasks, or of one task. Oldest first."""

    events: list[dict[str, Any]]


class GetTasks(Question):
    job_id: JobId
    start: Index = 0
    state: State | None = None


class Tasks(Open):
    tasks: list[tuple[int, State]]
    next_start: int | None = None


class GetGraph(Question):
    job_id: JobId


class Relative(Open):
    job_id: str
    state: State | None  # A parent that has not been submitted has none.
    level: int  # How many generations it comes after the job that was asked for. Ancestors are below 0.


class Edge(Open):
    parent: str
    child: str
    on: str


class Graph(Open):
    jobs: list[Relative]
    edges: list[Edge]
    more: bool
