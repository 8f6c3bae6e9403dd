"""What a spool keeps of each allocation that is not simply the whole job, sent for the first time.

All the manifests of a job at one site are kept in the folder that has the job's own uid. After a restore,
that one folder therefore leads to all the others.
"""

from collections.abc import Sequence

from msgspec import Struct

from broker.jobs.model import Allocation, JobRecord, Numbering, Share
from broker.messages.job import Resources


class Manifest(Struct, kw_only=True, omit_defaults=True):
    """Later releases must be able to read this, so it may only gain fields that have defaults."""

    uid: str
    number: int  # The allocation's place among the job's, counted from 1.
    submission: int = 1
    left: int = 0  # How many allocations the job had used before it came to this site.
    attempt: int = 1
    indexes: tuple[int, ...] = ()
    dropped: tuple[int, ...] = ()  # These tasks were cancelled, so the wrapper refuses to start them.
    numbering: Numbering | None = None
    resources: Resources | None = None
    raised: Resources | None = None
    max_running: int | None = None
    renumbered: bool = False
    share: Share | None = None
    held: bool = False  # It went to a pool held.


def of(
    job: JobRecord,
    allocation: Allocation,
    attempt: int,
    raised: Resources | None,
    dropped: Sequence[int] = (),
) -> Manifest | None:
    # An array that goes whole at last needs one too, to supersede that of an earlier submission of a piece.
    if (
        allocation.uid == job.uid
        and not (allocation.indexes or allocation.share or dropped)
        and (allocation.submissions == 1 or not allocation.numbering)
    ):
        return None
    return Manifest(
        uid=allocation.uid,
        number=1 + next(position for position, one in enumerate(job.allocations) if one is allocation),
        submission=allocation.submissions,
        left=sum(one.left for one in job.allocations),
        attempt=attempt,
        indexes=allocation.indexes,
        dropped=tuple(dropped),
        numbering=allocation.numbering,
        resources=allocation.resources,
        raised=raised or job.raised,
        max_running=allocation.max_running,
        renumbered=allocation.renumbered,
        share=allocation.share,
        held=allocation.sent_held and allocation.share is not None,
    )
