"""The schema. Times are seconds since the epoch; `data` columns hold msgspec structs as MessagePack."""

from typing import Any

import sqlalchemy as sa

metadata = sa.MetaData()

# SQLite numbers only a plain INTEGER key by itself.
Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _where(condition: str) -> dict[str, Any]:
    return {"sqlite_where": sa.text(condition), "postgresql_where": sa.text(condition)}


# A partial index is used only by a query that repeats its condition literally.
OPEN = "phase NOT IN ('done', 'swept')"
NEW = "phase = 'new'"
DONE = "phase = 'done'"
UNTRIMMED = "ended IS NOT NULL AND trimmed IS NULL"
ENDED = "ended IS NOT NULL"
ADMITTED = f"admitted AND {OPEN}"
RESTORED = "phase IN ('restored', 'returned')"
UNSENT = "sent IS NULL"
DELAYED = "refused_at IS NOT NULL"
STUCK = "type = 'job.stuck'"

identity = sa.Table(
    "identity",
    metadata,
    sa.Column("store_id", sa.Text, primary_key=True),
    sa.Column("moved_to", sa.Text),  # A database that has been copied must not be used again.
    sa.Column("move_finished", sa.Boolean),
)

jobs = sa.Table(
    "jobs",
    metadata,
    sa.Column("id", Id, primary_key=True),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("job_id", sa.Text, nullable=False),
    sa.Column("digest", sa.Text, nullable=False),
    sa.Column("accepted", sa.Double, nullable=False),
    # The following columns are for queries, and all but `trimmed` copy what `data` holds. They can be ahead
    # of `data`: a restore and the sweeper set `phase` without changing it, and admission sets `admitted` and
    # `slots` before it is written.
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("phase", sa.Text, nullable=False),
    sa.Column("site", sa.Text, nullable=False),
    sa.Column("cluster", sa.Text),
    sa.Column("admitted", sa.Boolean, nullable=False),
    sa.Column("slots", sa.Integer, nullable=False, server_default="1"),
    sa.Column("ended", sa.Double),
    sa.Column("trimmed", sa.Double),
    sa.Column("name", sa.Text),
    sa.Column("native_number", sa.Text),  # The native id, without the `[]` and `.server` that PBS adds.
    sa.Column("data", sa.LargeBinary, nullable=False),
    sa.UniqueConstraint("tenant", "job_id", name="jobs_key"),
    sa.Index("jobs_by_time", "tenant", "accepted", "id"),
    sa.Index("jobs_by_state", "tenant", "state", "accepted", "id"),
    sa.Index("jobs_by_cluster", "tenant", "cluster", "accepted", "id"),
    sa.Index("jobs_by_end", "tenant", "state", "ended", "id", **_where(ENDED)),
    sa.Index("jobs_by_name", "tenant", "name", "accepted", "id", **_where("name IS NOT NULL")),
    sa.Index("jobs_by_native_number", "tenant", "native_number", **_where("native_number IS NOT NULL")),
    sa.Index("jobs_restored", "id", **_where(RESTORED)),
    sa.Index("jobs_open", "site", "id", **_where(OPEN)),
    sa.Index("jobs_admitted", "tenant", "slots", "admitted", "phase", "id", **_where(ADMITTED)),
    sa.Index("jobs_new", "site", "id", **_where(NEW)),
    sa.Index("jobs_new_by_tenant", "site", "tenant", "id", **_where(NEW)),
    sa.Index("jobs_done", "site", "ended", **_where(DONE)),
    sa.Index("jobs_untrimmed", "ended", **_where(UNTRIMMED)),
)
UNFINISHED = (sa.text(OPEN), jobs.c.ended.is_(None))

# Each job's request. It is kept apart from `jobs`, so that a change of state does not rewrite a large script.
specs = sa.Table(
    "specs",
    metadata,
    sa.Column("job", Id, primary_key=True, autoincrement=False),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

# Likewise, the list of stored files of a job that has more than an event shows.
outputs = sa.Table(
    "outputs",
    metadata,
    sa.Column("job", Id, primary_key=True, autoincrement=False),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

labels = sa.Table(
    "labels",
    metadata,
    sa.Column("job", Id, primary_key=True),
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("value", sa.Text, nullable=False),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("accepted", sa.Double, nullable=False),
    sa.Index("labels_by_value", "tenant", "key", "value", "accepted", "job"),
)

# A copy of each job's `after`, by which its parents find it.
dependencies = sa.Table(
    "dependencies",
    metadata,
    sa.Column("job", Id, primary_key=True),
    # This is the producer's id for the parent, which may not have arrived yet.
    sa.Column("parent", sa.Text, primary_key=True),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("condition", sa.Text, nullable=False),
    sa.Index("dependencies_by_parent", "tenant", "parent"),
)

tasks = sa.Table(
    "tasks",
    metadata,
    sa.Column("job", Id, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

# The events that have not been sent are the outbox, and all of them are the history.
events = sa.Table(
    "events",
    metadata,
    sa.Column("id", Id, primary_key=True),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("job", Id),  # This is set for changes of state.
    sa.Column("stream", sa.Text, nullable=False),  # One stream's events are published in order.
    sa.Column("task", sa.Integer),
    sa.Column("type", sa.Text, nullable=False),
    sa.Column("key", sa.Text, nullable=False),  # A repeat has the same key.
    sa.Column("routing_key", sa.Text, nullable=False),
    sa.Column("subject", sa.Text),
    sa.Column("traceparent", sa.Text),
    sa.Column("time", sa.Double, nullable=False),
    sa.Column("body", sa.LargeBinary, nullable=False),
    sa.Column("sent", sa.Boolean),
    sa.Column("refused_at", sa.Double),
    # A job's first event has what a restored database must know of its request.
    sa.Column("request", sa.Text),
    sa.Index("events_by_job", "job", "id"),
    sa.Index("events_by_tenant", "tenant", "id"),
    sa.Index("events_by_time", "time"),
    sa.Index("events_unsent", "tenant", "id", **_where(UNSENT)),
    sa.Index("events_stuck", "subject", **_where(STUCK)),
    sa.Index("events_delayed", "refused_at", **_where(DELAYED)),
    sqlite_autoincrement=True,
)

# Control requests not yet applied. Keyed as the producer names the job, which may not have arrived yet.
controls = sa.Table(
    "controls",
    metadata,
    sa.Column("id", Id, primary_key=True),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("job_id", sa.Text, nullable=False),
    sa.Column("time", sa.Double, nullable=False),
    sa.Column("traceparent", sa.Text),
    sa.Column("data", sa.LargeBinary, nullable=False),
    sqlite_autoincrement=True,
)

# Control requests already recorded, so that a repeat is ignored.
request_keys = sa.Table(
    "request_keys",
    metadata,
    sa.Column("tenant", sa.Text, primary_key=True),
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("time", sa.Double, nullable=False),
    sa.Column("reply", sa.LargeBinary),  # A repeat of a `bulk` request gets this stored reply.
    sa.Index("request_keys_by_time", "time"),
)

# For each job that has been rerun, this has the new job's id. Retention does not remove these rows.
reruns = sa.Table(
    "reruns",
    metadata,
    sa.Column("tenant", sa.Text, primary_key=True),
    sa.Column("job_id", sa.Text, primary_key=True),
    sa.Column("rerun_as", sa.Text, nullable=False),
    sa.Column("request", sa.Text),  # The key by which a repeat of the request is recognised.
    sa.Index("reruns_by_new_id", "tenant", "rerun_as"),
    sa.Index("reruns_by_request", "tenant", "request"),
)

# Jobs that have ended, until the planner has told their children.
endings = sa.Table(
    "endings",
    metadata,
    sa.Column("job", Id, primary_key=True, autoincrement=False),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("job_id", sa.Text, nullable=False),
    sa.Column("state", sa.Text, nullable=False),
)

costs = sa.Table(
    "costs",
    metadata,
    sa.Column("job", Id, primary_key=True, autoincrement=False),
    # Part 0 is for the cluster and account that the job ended under. Any others are for earlier attempts.
    sa.Column("part", sa.Integer, primary_key=True, server_default="0"),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("cluster", sa.Text),
    sa.Column("account", sa.Text),
    sa.Column("day", sa.Text, nullable=False),
    sa.Column("ended", sa.Double, nullable=False),
    sa.Column("core_seconds", sa.Double),
    sa.Column("gpu_seconds", sa.Double),
    sa.Column("cpu_used", sa.Double),
    sa.Column("cpu_given", sa.Double),
    sa.Column("memory_used", sa.Double),
    sa.Column("memory_given", sa.Double),
    sa.Index("costs_by_time", "tenant", "ended"),
)

COST_FIGURES = ("core_seconds", "gpu_seconds", "cpu_used", "cpu_given", "memory_used", "memory_given")

# The sums of `costs` for each hour. Only database/costs.py writes to either table, which keeps them in step.
cost_totals = sa.Table(
    "cost_totals",
    metadata,
    sa.Column("tenant", sa.Text, primary_key=True),
    sa.Column("hour", sa.BigInteger, primary_key=True),
    sa.Column("day", sa.Text, primary_key=True),
    sa.Column("cluster", sa.Text, primary_key=True),  # It is empty if there was none.
    sa.Column("account", sa.Text, primary_key=True),  # It is empty if there was none.
    sa.Column("known", sa.Integer, primary_key=True),  # See `_KNOWN` in costs.py.
    sa.Column("jobs", sa.BigInteger, nullable=False),
    *(sa.Column(name, sa.Double) for name in COST_FIGURES),
)

# The dashboard's sessions. api/sessions.py says why a reader of this table learns no token.
sessions = sa.Table(
    "sessions",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),  # The hash of the browser's secret.
    sa.Column("owner", sa.Text, nullable=False),  # The hash of the token.
    sa.Column("token", sa.LargeBinary, nullable=False),
    sa.Column("expires", sa.Double, nullable=False),
)

workers = sa.Table(
    "workers",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("expires", sa.Double, nullable=False),
    # Digests of the groups of leases that it can serve, and of those that it has pinned. Only workers that
    # serve the same group share it out.
    sa.Column("sites", sa.Text, nullable=False),
)

leases = sa.Table(
    "leases",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("holder", sa.Text),  # A lease lasts as long as its holder's row in `workers`.
    sa.Column("epoch", sa.BigInteger, nullable=False),
)

sites = sa.Table(
    "sites",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

# How often each lease's holders have written. Workers and spools keep copies, which show a restore.
serials = sa.Table(
    "serials",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("value", sa.BigInteger, nullable=False),
    sa.Column("spooled", sa.BigInteger, nullable=False),  # The highest that the spool may have been told.
    sa.Column("spooled_at", sa.Double),
)

# One row: the latest restore, and how much of the journal in RabbitMQ the database is known to hold.
recovery = sa.Table(
    "recovery",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

# Where each site's jobs live.
spools = sa.Table(
    "spools",
    metadata,
    sa.Column("site", sa.Text, primary_key=True),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

# The tenants that have a queue for their submits in RabbitMQ, which cannot list queues over AMQP. A tenant
# stays here after it has left the settings, so that its submits are still read and refused.
submit_queues = sa.Table("submit_queues", metadata, sa.Column("tenant", sa.Text, primary_key=True))

# What the spools held after a restore, until the job that it belongs to has been dealt with.
folders = sa.Table(
    "folders",
    metadata,
    sa.Column("uid", sa.Text, primary_key=True),
    sa.Column("site", sa.Text, primary_key=True),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

inventories = sa.Table(
    "inventories",
    metadata,
    sa.Column("site", sa.Text, primary_key=True),
    sa.Column("summary", sa.LargeBinary, nullable=False),
    sa.Column("data", sa.LargeBinary),  # The last whole listing.
)

# The states of a cluster's nodes as last announced, whichever login saw them.
node_states = sa.Table(
    "node_states",
    metadata,
    sa.Column("cluster", sa.Text, primary_key=True),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

# The clusters that are drained and the tenants that are paused.
restrictions = sa.Table(
    "restrictions",
    metadata,
    sa.Column("kind", sa.Text, primary_key=True),  # `cluster` or `tenant`
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

audit = sa.Table(
    "audit",
    metadata,
    sa.Column("id", Id, primary_key=True),
    sa.Column("time", sa.Double, nullable=False),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("sender", sa.Text),
    sa.Column("type", sa.Text, nullable=False),
    sa.Column("data", sa.LargeBinary, nullable=False),
    sa.Index("audit_by_time", "time"),
    sqlite_autoincrement=True,
)

# The jobs that each entry of the audit trail is about.
audit_jobs = sa.Table(
    "audit_jobs",
    metadata,
    sa.Column("entry", Id, primary_key=True),
    sa.Column("tenant", sa.Text, primary_key=True),
    sa.Column("job_id", sa.Text, primary_key=True),
    sa.Index("audit_jobs_by_job", "job_id"),
)

# What each job counts for in its tenant's budget, until its cost is known.
reservations = sa.Table(
    "reservations",
    metadata,
    sa.Column("job", Id, primary_key=True, autoincrement=False),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("core_seconds", sa.Double, nullable=False),
    sa.Column("gpu_seconds", sa.Double, nullable=False),
    # What the job, or each of its tasks, asked for.
    sa.Column("cpus", sa.Double, nullable=False),
    sa.Column("gpus", sa.Double, nullable=False),
    sa.Index("reservations_by_tenant", "tenant"),
)

# Usage that budgets count and `costs` lacks, because retention has removed it or accounting never told it.
extra_costs = sa.Table(
    "extra_costs",
    metadata,
    sa.Column("tenant", sa.Text, primary_key=True),
    sa.Column("day", sa.Text, primary_key=True),
    sa.Column("core_seconds", sa.Double, nullable=False),
    sa.Column("gpu_seconds", sa.Double, nullable=False),
)

# The budget events that have been sent. A new period or a new limit has its own.
budget_alerts = sa.Table(
    "budget_alerts",
    metadata,
    sa.Column("tenant", sa.Text, primary_key=True),
    sa.Column("period", sa.Text, primary_key=True),
    sa.Column("resource", sa.Text, primary_key=True),
    sa.Column("hours", sa.Double, primary_key=True),
    sa.Column("percent", sa.Integer, primary_key=True),
)
