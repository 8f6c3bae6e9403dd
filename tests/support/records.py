"""Jobs in a table, for tests of the rules. Nothing here needs a server."""

from broker.jobs import allocations, submissions
from broker.jobs.model import JobRecord, Layout, Paths
from broker.jobs.phases import Phase
from broker.jobs.table import JobTable
from broker.messages.job import Job
from broker.messages.states import State

UID = "00000000000000ff"
PATHS = Paths("/work", "/work/out", "/work/err")


def accepted(clock=lambda: 0.0, **fields):
    """A table with one job that is ready to be sent."""
    table = JobTable(clock)
    defaults = {"uid": UID, "tenant": "t", "job_id": "j", "accepted_at": 0, "site": "s", "cluster": "s"}
    job = JobRecord(state=State.ACCEPTED, phase=Phase.READY, admitted=True, **defaults | fields)
    table.add(job)
    table.accept(job)
    return table, job


def send(table, job, numbering=None, indexes=(), **request):
    """Open a submission of the job's next allocation, and return that allocation."""
    allocation = submissions.next_allocation(table, job, "work")
    layout = Layout(PATHS, bool(job.hold), numbering, indexes)
    submissions.begin(table, job, allocation, Job(script="true", **request), layout, table.clock())
    return allocation


def queued(clock=lambda: 0.0, native_id="1", **fields):
    """A table with one job that the scheduler has taken."""
    table, job = accepted(clock, **fields)
    allocations.adopt(table, job, send(table, job), native_id)
    return table, job
