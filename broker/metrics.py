"""The Prometheus metrics. No label names a job, because each label value creates a new time series."""

from prometheus_client import Counter, Gauge, Histogram

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

# These metrics describe one worker, so a query should sum them over all workers.
REQUESTS = Counter(
    "hpc_broker_requests", "Requests handled, by error code or `ok`.", ["type", "result", "tenant"]
)
REQUEST_SECONDS = Histogram(
    "hpc_broker_request_seconds", "From a request's delivery to its reply.", ["type"], buckets=_BUCKETS
)
SUBMIT_SECONDS = Histogram(
    "hpc_broker_submit_seconds",
    "From a job's acceptance until the scheduler has it, waits included.",
    ["cluster"],
    buckets=_BUCKETS,
)
JOBS_ENDED = Counter("hpc_broker_jobs_ended", "Jobs given a final state.", ["cluster", "state", "tenant"])
JOB_FAULTS = Counter(
    "hpc_broker_job_faults", "Internal errors in `planning`, `submitting` or `judging` one job.", ["stage"]
)
for _stage in ("planning", "submitting", "judging"):
    JOB_FAULTS.labels(_stage)  # It must exist at zero, or Prometheus's `increase` misses the first error.
SCHEDULER_CALLS = Counter(
    "hpc_broker_scheduler_calls", "Calls to a scheduler: `submit`, `query` or `control`.", ["site", "kind"]
)
UNREADABLE_ROWS = Counter(
    "hpc_broker_unreadable_rows",
    "Rows of scheduler output that could not be read, in a `poll`, `accounting`, `usage` or `inventory`.",
    ["site", "query"],
)
TRANSFERRED = Counter(
    "hpc_broker_transferred_bytes", "Bytes of whole files moved: `in` or `out`.", ["cluster", "direction"]
)
EVENTS_PUBLISHED = Counter("hpc_broker_events_published", "Events that RabbitMQ confirmed.")
EVENTS_REFUSED = Counter(
    "hpc_broker_events_refused", "Events that RabbitMQ refused, to be retried.", ["tenant"]
)
EVENTS_SKIPPED = Counter("hpc_broker_events_skipped", "Events that a full queue has missed.", ["tenant"])
EVENTS_STALLED = Gauge(
    "hpc_broker_events_stalled", "Whether RabbitMQ is failing to confirm events.", ["tenant"]
)
REPLIES_DROPPED = Counter("hpc_broker_replies_dropped", "Replies dropped while RabbitMQ was not taking any.")
DEAD_LETTERED = Counter("hpc_broker_dead_lettered", "Requests that became dead letters.")
RESTORES = Counter(
    "hpc_broker_restores", "Times that this worker found the database to have gone back in time."
)
SETTINGS_RELOADS = Counter("hpc_broker_settings_reloads", "Times that this worker took up changed settings.")
SETTINGS_ERROR = Gauge("hpc_broker_settings_error", "Whether the settings file was refused for an error.")
SETTINGS_NEED_RESTART = Gauge(
    "hpc_broker_settings_need_restart", "Whether the settings file has a change that needs a restart."
)
LEASES = Gauge("hpc_broker_leases", "Leases that this worker holds.")
READY = Gauge("hpc_broker_ready", "Whether this worker reaches RabbitMQ and the database.")

# These describe the whole namespace and are read at each scrape, so a query should take their maximum.
JOBS = Gauge("hpc_broker_jobs", "Unfinished jobs.", ["cluster", "state", "tenant"])
JOBS_IN_DOUBT = Gauge("hpc_broker_jobs_in_doubt", "Jobs whose submission is unconfirmed.", ["cluster"])
JOBS_RESTORED = Gauge(
    "hpc_broker_jobs_restored", "Jobs that wait to be reconciled after a restore of the database."
)
JOBS_UNFOLLOWED = Gauge(
    "hpc_broker_jobs_unfollowed", "Unfinished jobs on sites that are not in the settings."
)
SITE_UP = Gauge(
    "hpc_broker_site_up", "Whether a site has a lease holder that can work there.", ["cluster", "site"]
)
SITE_LOGIN_NEEDED = Gauge(
    "hpc_broker_site_login_needed", "Whether a site waits for `hpc-broker login`.", ["cluster", "site"]
)
DRAINED = Gauge(
    "hpc_broker_site_drained", "Whether an operator has drained a site's cluster.", ["cluster", "site"]
)
PAUSED = Gauge("hpc_broker_tenant_paused", "Whether an operator has paused a tenant.", ["tenant"])
BUDGET_HOURS = Gauge(
    "hpc_broker_budget_hours",
    "A budget's `limit`, and what is `used` and `reserved`.",
    ["tenant", "resource", "part"],
)
POOL_ALLOCATIONS = Gauge(
    "hpc_broker_pool_allocations", "A pool's allocations: `running` or `queued`.", ["site", "pool", "state"]
)
POOL_CPUS = Gauge(
    "hpc_broker_pool_cpus",
    "The CPUs of its running allocations: `used` or `free`.",
    ["site", "pool", "state"],
)
POOL_JOBS = Gauge(
    "hpc_broker_pool_jobs", "The jobs and tasks in a pool: `running` or `waiting`.", ["site", "pool", "state"]
)
POOL_PROBLEM = Gauge(
    "hpc_broker_pool_problem", "Whether a pool's allocations fail or cannot start.", ["site", "pool"]
)
OUTBOX_BACKLOG = Gauge("hpc_broker_outbox_backlog", "Events not yet confirmed.")
OUTBOX_AGE = Gauge("hpc_broker_outbox_age_seconds", "The age of the oldest event not yet confirmed.")
DEAD_LETTERS = Gauge("hpc_broker_dead_letters", "Messages in the dead-letter queue.")
QUEUE_DEPTH = Gauge("hpc_broker_queue_depth", "Requests that no worker has been handed yet.", ["queue"])
