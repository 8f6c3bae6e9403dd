"""Where a site's jobs live, and how to name jobs to an operator."""

from collections.abc import Collection

from msgspec import Struct

from broker.config import DEFAULT_TENANT
from broker.jobs.dependencies import some
from broker.jobs.model import JobRecord


class Home(Struct, frozen=True, omit_defaults=True):
    """The login and the spool through which a site's jobs were submitted."""

    host: str
    port: int | None
    spool: str  # As the settings gave it.
    user: str  # As the login node told it.
    path: str  # The spool's absolute path.

    def __str__(self) -> str:
        return f"{self.user}@{self.host}{f' (port {self.port})' if self.port else ''}:{self.path}"


def named(jobs: Collection[JobRecord]) -> str:
    """Such as "2 unfinished jobs (run-1, physics/run-2)"."""
    names = (job.job_id if job.tenant == DEFAULT_TENANT else f"{job.tenant}/{job.job_id}" for job in jobs)
    return f"{len(jobs):,} unfinished job{'s' * (len(jobs) != 1)} ({some(names, len(jobs))})"


def stranded(site: str, jobs: Collection[JobRecord]) -> str:
    return f"the settings no longer have {site} for {named(jobs)}"


def remedy(site: str) -> str:
    return f"Put the settings back until they have ended, or run `hpc-broker give-up {site}`."
