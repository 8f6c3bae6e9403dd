"""What happens next at a site: which service takes up a job or an allocation that the rules have changed.

The rules in `jobs/` call no service. They list what they have changed in the table's `handoffs`, and the
table's `keep` loop brings that list here before it stores the changes. A job normally passes through these:

    arrivals -> admission -> transfers (inputs) -> submitter -> poller -> transfers (outputs) -> finalizer

Admission asks the gate about each job, and so does the submitter. The poller needs no handoff, because it
looks at every allocation that a scheduler may have. `service.py` tells the transfers which code handles the
inputs and which the outputs.

A retry goes from the poller to the retrier, and from there to the submitter again. The mover takes a job that
has not started back to the planner. For a job in a pool, the intake and the feeder (see `pools/`) take the
places of the submitter and the poller.

Some time may pass between a change and its handoff, so a service checks that a job is still its to work on.
"""

from collections.abc import Iterator

from msgspec import Struct

from broker.jobs import submissions
from broker.jobs.changes import Handoffs
from broker.jobs.model import Allocation, JobRecord
from broker.jobs.phases import Phase
from broker.services.site.admission import Admission
from broker.services.site.canceller import Canceller
from broker.services.site.context import Context
from broker.services.site.controller import Controller
from broker.services.site.finalizer import Finalizer
from broker.services.site.health import Source
from broker.services.site.inventory_refresh import InventoryRefresher
from broker.services.site.mover import Mover
from broker.services.site.pools.feeder import Feeder
from broker.services.site.pools.intake import PoolIntake
from broker.services.site.retrier import Retrier
from broker.services.site.submitter import Submitter
from broker.services.site.transfers.runner import Transfers


class Router(Struct):
    context: Context
    admission: Admission
    transfers: Transfers
    submitter: Submitter
    canceller: Canceller
    controller: Controller
    finalizer: Finalizer
    inventory: InventoryRefresher
    retrier: Retrier
    mover: Mover
    intake: PoolIntake
    feeder: Feeder

    def route(self, handoffs: Handoffs) -> Iterator[None]:
        """There is a step for each, since all the jobs of a site come at once when its lease is taken."""
        for job in handoffs.jobs.values():
            self._route_job(job)
            yield
        for job, allocation in handoffs.allocations.values():
            self._route_allocation(job, allocation)
            yield
        for job, just_listed in handoffs.cancels.values():
            self.canceller.add(job, just_listed=just_listed)
            self.feeder.update(job)
            yield
        if self.context.arrivals.for_cluster:
            self.controller.wake()
        if self.context.arrivals.for_pool:
            self.feeder.wake()
        for source, recovered in self.context.health.take_changes():
            self._route_health(source, recovered)

    def _route_job(self, job: JobRecord) -> None:
        self.context.arrivals.resume(job)  # Control requests may have waited for it to move on.
        self.context.gate.budgets.update(job)
        self.transfers.update(job)  # This starts a transfer in STAGING and COLLECTING, and stops any other.
        self.submitter.update(job)  # This queues it if it has something to send.
        self.intake.update(job)  # So does this, if it may go to a pool.
        self.feeder.update(job)
        self.retrier.update(job)
        self.mover.update(job)
        self.admission.update(job)  # This counts the tasks of an array towards the limits.
        match job.phase:
            case Phase.READY if submissions.needs_admission(job):
                self.admission.add(job)
            case Phase.CLOSING:
                self.finalizer.add(job)
            case Phase.NEW:
                self.admission.wake()  # It has left for another site, which makes room here.

    def _route_allocation(self, job: JobRecord, allocation: Allocation) -> None:
        self.context.arrivals.resume(job)
        self.submitter.update(job)
        self.intake.update(job)
        self.feeder.update(job)
        self.retrier.update(job)
        self.mover.update(job)
        match allocation.phase:
            case Phase.UNCONFIRMED:
                self.context.poll_now()
            case Phase.LIVE:
                self.context.poll_soon()
            case Phase.CLOSING:
                self.finalizer.add(job)

    def _route_health(self, source: Source, recovered: bool) -> None:
        self.submitter.health_changed(retry_now=recovered and source != "submit")
        self.inventory.wake()
        if recovered and source != "poll":
            self.context.poll_now()
        else:
            self.context.poller_wakeup.notify()
