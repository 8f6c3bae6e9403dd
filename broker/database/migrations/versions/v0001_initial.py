"""The first schema."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _where(condition: str) -> dict[str, Any]:
    return {"sqlite_where": sa.text(condition), "postgresql_where": sa.text(condition)}


def upgrade() -> None:
    op.create_table(
        "asks",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("site", sa.Text(), nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("question", sa.LargeBinary(), nullable=False),
        sa.Column("answer", sa.LargeBinary()),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "controls",
        sa.Column("id", _ID, nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("traceparent", sa.Text()),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "costs",
        sa.Column("job", _ID, autoincrement=False, nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("cluster", sa.Text()),
        sa.Column("account", sa.Text()),
        sa.Column("day", sa.Text(), nullable=False),
        sa.Column("ended", sa.Double(), nullable=False),
        sa.Column("core_seconds", sa.Double()),
        sa.Column("gpu_seconds", sa.Double()),
        sa.Column("cpu_used", sa.Double()),
        sa.Column("cpu_given", sa.Double()),
        sa.Column("memory_used", sa.Double()),
        sa.Column("memory_given", sa.Double()),
        sa.PrimaryKeyConstraint("job"),
    )
    op.create_index("costs_by_time", "costs", ["tenant", "ended"])
    op.create_table(
        "endings",
        sa.Column("job", _ID, autoincrement=False, nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("job"),
    )
    op.create_table(
        "events",
        sa.Column("id", _ID, nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("job", _ID),
        sa.Column("stream", sa.Text(), nullable=False),
        sa.Column("task", sa.Integer()),
        sa.Column("type", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("routing_key", sa.Text(), nullable=False),
        sa.Column("subject", sa.Text()),
        sa.Column("traceparent", sa.Text()),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("body", sa.LargeBinary(), nullable=False),
        sa.Column("sent", sa.Boolean()),
        sa.Column("refused_at", sa.Double()),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index("events_by_job", "events", ["job", "id"])
    op.create_index("events_by_tenant", "events", ["tenant", "id"])
    op.create_index("events_by_time", "events", ["time"])
    op.create_index("events_delayed", "events", ["refused_at"], **_where("refused_at IS NOT NULL"))
    op.create_index("events_unsent", "events", ["id"], **_where("sent IS NULL"))
    op.create_table(
        "identity",
        sa.Column("store_id", sa.Text(), nullable=False),
        sa.Column("moved_to", sa.Text()),
        sa.Column("move_finished", sa.Boolean()),
        sa.PrimaryKeyConstraint("store_id"),
    )
    op.create_table(
        "inventories",
        sa.Column("site", sa.Text(), nullable=False),
        sa.Column("summary", sa.LargeBinary(), nullable=False),
        sa.Column("data", sa.LargeBinary()),
        sa.PrimaryKeyConstraint("site"),
    )
    op.create_table(
        "jobs",
        sa.Column("id", _ID, nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("accepted", sa.Double(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("phase", sa.Text(), nullable=False),
        sa.Column("site", sa.Text(), nullable=False),
        sa.Column("cluster", sa.Text()),
        sa.Column("admitted", sa.Boolean(), nullable=False),
        sa.Column("ended", sa.Double()),
        sa.Column("trimmed", sa.Double()),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("tenant", "job_id", name="jobs_key"),
    )
    op.create_index("jobs_by_cluster", "jobs", ["tenant", "cluster", "accepted", "id"])
    op.create_index("jobs_by_state", "jobs", ["tenant", "state", "accepted", "id"])
    op.create_index("jobs_by_time", "jobs", ["tenant", "accepted", "id"])
    op.create_index("jobs_done", "jobs", ["site", "ended"], **_where("phase = 'done'"))
    op.create_index("jobs_new", "jobs", ["site", "id"], **_where("phase = 'new'"))
    op.create_index("jobs_open", "jobs", ["site", "id"], **_where("phase NOT IN ('done', 'swept')"))
    op.create_index("jobs_untrimmed", "jobs", ["ended"], **_where("ended IS NOT NULL AND trimmed IS NULL"))
    op.create_table(
        "labels",
        sa.Column("job", _ID, nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("value", sa.Text(), nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("accepted", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("job", "key"),
    )
    op.create_index("labels_by_value", "labels", ["tenant", "key", "value", "accepted", "job"])
    op.create_table(
        "leases",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("holder", sa.Text()),
        sa.Column("epoch", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "node_states",
        sa.Column("cluster", sa.Text(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("cluster"),
    )
    op.create_table(
        "outputs",
        sa.Column("job", _ID, autoincrement=False, nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("job"),
    )
    op.create_table(
        "request_keys",
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("tenant", "key"),
    )
    op.create_index("request_keys_by_time", "request_keys", ["time"])
    op.create_table(
        "sites",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "specs",
        sa.Column("job", _ID, autoincrement=False, nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("job"),
    )
    op.create_table(
        "tasks",
        sa.Column("job", _ID, nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("job", "number"),
    )
    op.create_table(
        "workers",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("expires", sa.Double(), nullable=False),
        sa.Column("sites", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
