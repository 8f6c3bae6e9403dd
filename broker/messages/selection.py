"""Filters on events, which both the client and the HTTP API apply."""

from typing import Annotated

from msgspec import Struct

from broker.messages.events import Event, OperatorEvent, TaskState
from broker.messages.fields import JobId, Labels, Name, doc
from broker.messages.states import State


class Selection(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Filters on a tenant's events. An empty filter lets everything through."""

    job_ids: Annotated[frozenset[JobId], doc("Only the events of these jobs.")] = frozenset()
    states: Annotated[frozenset[State], doc("Only changes to these states.")] = frozenset()
    cluster: Annotated[Name | None, doc("Only events on this cluster.")] = None
    labels: Annotated[Labels, doc("Only the events of jobs with all these labels.")] = {}
    tasks: Annotated[bool, doc("Include the events of arrays' tasks.")] = True
    operators: Annotated[bool, doc("Include the events about clusters and nodes.")] = False

    def matches(self, event: Event) -> bool:
        if self.cluster and getattr(event, "cluster", None) != self.cluster:
            return False
        if isinstance(event, OperatorEvent):
            return self.operators
        return (
            (self.tasks or not isinstance(event, TaskState))
            and (not self.job_ids or getattr(event, "job_id", None) in self.job_ids)
            and (not self.states or getattr(event, "state", None) in self.states)
            and self.labels.items() <= getattr(event, "labels", {}).items()
        )
