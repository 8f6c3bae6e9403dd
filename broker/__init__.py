"""Run jobs from RabbitMQ on remote batch schedulers, exactly once."""

from typing import TYPE_CHECKING

from broker.config import ConfigError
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
    TaskState,
    TenantPaused,
)
from broker.messages.files import Input, Output
from broker.messages.job import After, Array, Changes, Item, Job, Mail, Resources
from broker.messages.replies import JobStatus
from broker.messages.requests import Filter
from broker.messages.retry import Retry
from broker.messages.software import Container
from broker.messages.states import Code, Reason, Refusal, State

if TYPE_CHECKING:
    from broker.client import BlockingClient, Client, ClientError, NoAnswer, NoWorker, Unreachable
else:

    def __getattr__(name: str) -> object:
        # The client is imported on first use, so that importing another part of `broker` does not load it.
        if name not in __all__:
            raise AttributeError(f"module 'broker' has no attribute {name!r}")
        from broker import client

        return getattr(client, name)


__all__ = [
    "After",
    "Array",
    "BlockingClient",
    "BudgetAlert",
    "Changes",
    "Client",
    "ClientError",
    "ClusterDrained",
    "ClusterHealth",
    "Code",
    "ConfigError",
    "Container",
    "Event",
    "Filter",
    "Input",
    "Item",
    "Job",
    "JobState",
    "JobStatus",
    "JobStuck",
    "JobUpdated",
    "JobUsage",
    "Mail",
    "NoAnswer",
    "NoWorker",
    "NodeChanged",
    "Output",
    "Reason",
    "Refusal",
    "Refused",
    "Resources",
    "Retry",
    "State",
    "TaskState",
    "TenantPaused",
    "Unreachable",
]
