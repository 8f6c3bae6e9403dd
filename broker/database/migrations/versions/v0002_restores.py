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


def upgrade() -> None:
    op.drop_table("asks")  # Queries for a site now travel through RabbitMQ.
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
