"""What it takes to notice a restore, to remember where jobs live, and to list jobs by their end."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_EMPTY_STRUCT = b"\x80"


def _partial_index(name: str, columns: list[str], condition: str) -> None:
    op.create_index(
        name, "jobs", columns, sqlite_where=sa.text(condition), postgresql_where=sa.text(condition)
    )


def _add_cost_totals() -> None:
    figures = ("core_seconds", "gpu_seconds", "cpu_used", "cpu_given", "memory_used", "memory_given")
    op.create_table(
        "cost_totals",
        sa.Column("tenant", sa.Text(), primary_key=True),
        sa.Column("hour", sa.BigInteger(), primary_key=True),
        sa.Column("day", sa.Text(), primary_key=True),
        sa.Column("cluster", sa.Text(), primary_key=True),
        sa.Column("account", sa.Text(), primary_key=True),
        sa.Column("known", sa.Integer(), primary_key=True),
        sa.Column("jobs", sa.BigInteger(), nullable=False),
        *(sa.Column(name, sa.Double()) for name in figures),
    )
    known = " + ".join(
        f"CASE WHEN {name} IS NULL THEN 0 ELSE {1 << bit} END" for bit, name in enumerate(figures)
    )
    op.execute(f"""
        INSERT INTO cost_totals
        SELECT tenant, floor(floor(ended) / 3600), day, coalesce(cluster, ''), coalesce(account, ''),
            {known}, count(*), {", ".join(f"sum({name})" for name in figures)}
        FROM costs GROUP BY 1, 2, 3, 4, 5, 6
    """)


def upgrade() -> None:
    _add_cost_totals()
    op.drop_table("asks")  # Queries for a site now travel through RabbitMQ.
    op.drop_index("events_unsent", "events")
    unsent = sa.text("sent IS NULL")
    op.create_index("events_unsent", "events", ["tenant", "id"], sqlite_where=unsent, postgresql_where=unsent)
    _partial_index("jobs_by_end", ["tenant", "state", "ended", "id"], "ended IS NOT NULL")
    _partial_index("jobs_restored", ["id"], "phase IN ('restored', 'returned')")
    op.add_column("events", sa.Column("request", sa.Text()))
    op.create_table(
        "serials",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("value", sa.BigInteger(), nullable=False),
        sa.Column("spooled", sa.BigInteger(), nullable=False),
        sa.Column("spooled_at", sa.Double()),
    )
    recovery = op.create_table(
        "recovery",
        sa.Column("id", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
    )
    op.bulk_insert(recovery, [{"id": 1, "data": _EMPTY_STRUCT}])
    op.create_table(
        "spools",
        sa.Column("site", sa.Text(), primary_key=True),
        sa.Column("data", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "folders",
        sa.Column("uid", sa.Text(), primary_key=True),
        sa.Column("site", sa.Text(), primary_key=True),
        sa.Column("data", sa.LargeBinary(), nullable=False),
    )
