"""The answers that the dashboard needs and that no request gives. Each is bounded in size."""

from collections.abc import Callable
from typing import Any, NamedTuple

import sqlalchemy as sa
from msgspec import Struct

from broker.api.dashboard import attention, job_parts, many_jobs
from broker.config import Config
from broker.messages import dashboard


class Answerer(NamedTuple):
    question: type[dashboard.Question]
    read: Callable[[sa.Connection, Config, str, Any], Struct]  # The string is the caller's tenant.


ANSWERERS = {
    "activity": Answerer(dashboard.GetActivity, many_jobs.activity),
    "attention": Answerer(dashboard.GetAttention, attention.attention),
    "search": Answerer(dashboard.Search, many_jobs.search),
    "timeline": Answerer(dashboard.GetTimeline, job_parts.timeline),
    "tasks": Answerer(dashboard.GetTasks, job_parts.tasks),
    "graph": Answerer(dashboard.GetGraph, job_parts.graph),
}
