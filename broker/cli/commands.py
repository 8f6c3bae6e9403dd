"""The table of commands. Each is imported only when it is run, which keeps start-up short.

To add a command, write a function in `user/` or `operator/` and give it a row here. The row's summary is
shown by `hpc-broker --help`, and the function's docstring by `hpc-broker COMMAND --help`.
"""

from typing import NamedTuple


class Command(NamedTuple):
    name: str
    path: str
    """`module:function`, relative to `broker.cli`."""
    summary: str


SECTIONS: dict[str, tuple[Command, ...]] = {
    "Jobs": (
        Command("submit", "user.submit:submit", "Submit scripts, or a file of jobs."),
        Command("wait", "user.waiting:wait", "Wait for jobs to end."),
        Command("status", "user.status:status", "Show everything about a job."),
        Command("list", "user.listing:list_jobs", "List jobs, newest first."),
        Command("logs", "user.logs:logs", "Print or follow the output of jobs."),
        Command("results", "user.results:results", "Show the values that a job's tasks returned."),
        Command("fetch", "user.results:fetch", "Download a job's outputs."),
        Command("events", "user.events:events", "Show events as they happen."),
        Command("history", "user.events:history", "Show past events."),
    ),
    "Control": (
        Command("cancel", "user.control:cancel", "Cancel jobs or tasks."),
        Command("hold", "user.control:hold", "Keep jobs from starting."),
        Command("release", "user.control:release", "Let held jobs start."),
        Command("signal", "user.control:signal", "Send a signal to a running script."),
        Command("update", "user.control:update", "Change jobs that were submitted, or move them."),
        Command("rerun", "user.rerun:rerun", "Run jobs again that did not complete."),
    ),
    "Clusters": (
        Command("top", "user.top:top", "Watch clusters, jobs and events on one screen."),
        Command("clusters", "user.clusters:clusters", "Show the health and load of the clusters."),
        Command("nodes", "user.clusters:nodes", "Show a cluster's nodes."),
        Command("explain", "user.submit:explain", "Say why a job waits, or where one could start."),
        Command("usage", "user.usage:usage", "Sum what finished jobs consumed."),
        Command("tenants", "user.tenants:tenants", "Show budgets, pauses and unfinished jobs."),
    ),
    "Operating": (
        Command("worker", "operator.operate:worker", "Run a worker."),
        Command("check", "operator.check:check", "Test RabbitMQ, the database and each cluster."),
        Command("login", "operator.login:login", "Answer a cluster's prompts for a second factor."),
        Command("drain", "operator.maintenance:drain", "Stop submitting to a cluster."),
        Command("pause", "operator.maintenance:pause", "Stop submitting a tenant's jobs."),
        Command("resume", "operator.maintenance:resume", "Undo a drain or a pause."),
        Command("audit", "operator.maintenance:audit", "Show who has sent which control requests."),
        Command("dead-letters", "operator.dead_letters:app", "Manage unreadable or unroutable requests."),
        Command("store", "operator.operate:store", "Manage the database."),
        Command("give-up", "operator.operate:give_up", "End the jobs of a site that will not come back."),
        Command("token", "operator.token:token", "Make a token for the HTTP API."),
        Command("permissions", "operator.operate:permissions", "Print each user's RabbitMQ permissions."),
    ),
    "Help": (Command("completion", "completion:completion", "Print a completion script for your shell."),),
}
