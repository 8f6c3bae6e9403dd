"""Choosing a cluster: one that can start the job now, then by preferences, then by the shortest wait."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence, Set

from msgspec import Struct

from broker.messages.inventory import PoolInfo
from broker.placement.capacity import UNKNOWN, ClusterCapacity
from broker.placement.feasibility import RANK, FeasibilityChecker, Fit
from broker.placement.inventory import Inventory
from broker.placement.requirements import CPUS, GPUS, Option, Requirements

# The time limit that is assumed until some job has given one. Only ratios of limits affect the ranking.
_USUAL_SECONDS = 3600
_BLIND_WAIT = 10**12
_MAX_REASON_CHARS = 4000


class Sent(Struct, frozen=True):
    """What is reserved for a job that was sent to a site after the site's latest inventory was read."""

    option: Option
    copies: int


class SiteLoad:
    """One site: its latest listing, and the jobs sent there that the listing cannot show."""

    def __init__(self, inventory: Inventory, shown: Sequence[int] = ()) -> None:
        self.open_jobs = 0
        self._sent: dict[int, Sent] = {}
        self._work: Counter[tuple[str, str, bool]] = Counter()
        self.relist(inventory, shown)

    def relist(self, inventory: Inventory, shown: Sequence[int]) -> None:
        """Start from a newer listing, in which the jobs `shown` are already counted."""
        self._shown = set(shown)
        self.capacity = ClusterCapacity(inventory)
        self.checker = FeasibilityChecker(self.capacity)
        self._sizes: dict[object, dict[str, tuple[float, float]]] = {}
        self._drift = 0
        for pk in shown:
            self.release(pk)
        self._reserve_again()

    def reconcile(self, open_jobs: Set[int]) -> list[int]:
        """Forget the jobs that the site no longer has. Returns those that it has and that are not counted."""
        for pk in self._sent.keys() - open_jobs:
            self.release(pk)
        self._shown &= open_jobs
        self.open_jobs = len(open_jobs)
        # Because nodes are grouped, one job's resources cannot be given back alone, and everything must be
        # reserved again. That is put off until a fiftieth of the jobs have ended.
        if self._drift * 50 > len(self._sent):
            self._reserve_again()
        return sorted(open_jobs - self._shown - self._sent.keys())

    def ignore(self, pk: int) -> None:
        """Count the job as known, although it takes no resources."""
        self._shown.add(pk)

    def reserve(self, pk: int, option: Option, copies: int) -> None:
        self.release(pk)
        self._sent[pk] = sent = Sent(option, copies)
        self._count(sent, 1)
        self.capacity.reserve(option, copies)

    def release(self, pk: int) -> None:
        """Forget a job that has ended or gone elsewhere.

        Its resources stay reserved until the next `relist`, or until `reconcile` finds enough jobs gone.
        """
        if sent := self._sent.pop(pk, None):
            self._count(sent, -1)
            self._drift += 1

    def _reserve_again(self) -> None:
        self._drift = 0
        self.capacity.clear()
        for sent in self._sent.values():
            self.capacity.reserve(sent.option, sent.copies)

    def _count(self, sent: Sent, sign: int) -> None:
        walltime = sent.option.walltime
        for resource in (CPUS, GPUS):
            amount = round(sent.option.total(resource)) * sent.copies * (walltime or 1)
            self._work[sent.option.queue, resource, walltime is not None] += sign * amount

    def wait(self, option: Option, copies: int, usual: float) -> float:
        """Estimate how many seconds the queue's nodes need for all their work and this job.

        A job whose time limit is not known is assumed to take `usual` seconds.
        """
        size = self._size(option)
        # Queues that share nodes compete for them.
        rivals = {queue for group in self.capacity.groups(option) for queue in group.sample.queues}
        waits = [0.0]
        for resource, (total, used) in size.items():
            if not (own := option.total(resource)):
                continue
            work = used * usual + own * copies * (option.walltime or usual)
            for queue in rivals:
                work += self._work[queue, resource, True] + self._work[queue, resource, False] * usual
            if resource == CPUS:
                queued = self.capacity.queues[option.queue]
                work += (
                    (queued.pending if queued.pending_cpus is None else queued.pending_cpus) or 0
                ) * usual
            waits.append(work / total if total else math.inf)
        return max(waits)

    def _size(self, option: Option) -> dict[str, tuple[float, float]]:
        """The CPUs and GPUs in service in the option's queue, and how many the listing shows in use."""
        key = option.queue, option.also
        if key not in self._sizes:
            groups = [group for group in self.capacity.groups(option) if group.serves(option)]
            self._sizes[key] = {}
            for resource in (CPUS, GPUS):
                total = free = 0.0
                for group in groups:
                    if group.has(resource) < UNKNOWN:
                        total += group.has(resource) * group.count
                        free += sum(room[group.places[resource]] * n for room, n in group.listed.items())
                self._sizes[key][resource] = total, max(0, total - free)
        return self._sizes[key]


class Candidate(Struct, kw_only=True):
    """A cluster that matches the job's selector."""

    cluster: str
    site: str
    load: SiteLoad | None = None  # It is None until the cluster has been listed.
    requirements: Requirements | None = None
    pool: PoolInfo | None = None  # The job would run in this pool.
    refusal: str | None = None  # Its scheduler cannot do what the job asks.
    down: str | None = None
    outdated: bool = False  # The listing is too old to rule a job out.
    limited: str | None = None  # The broker's own limits keep further jobs back.
    deferred: str | None = None  # The job is held, or its start time has not come.
    detours: bool = True  # The broker may choose a queue for the job.
    unmet_labels: Sequence[str] = ()

    @property
    def _has_room_in_pool(self) -> bool:
        pool, cpus = self.pool, self.requirements.pool_cpus if self.requirements else 0
        return pool is not None and pool.free_cpus >= cpus * (pool.waiting_jobs + 1)

    @property
    def _pool_obstacle(self) -> str | None:
        """Why the pool would not get another allocation at once, even if the cluster had room for one."""
        if (pool := self.pool) is None or self.requirements is None:
            return None
        wanted = pool.used_cpus + self.requirements.pool_cpus * (pool.waiting_jobs + 1)
        if wanted > pool.cpus * pool.max_allocations:
            return f"the pool {pool.name} is full, and {pool.waiting_jobs:,} jobs wait in it"
        return pool.problem and f"the pool {pool.name}: {pool.problem}"

    def fit(self) -> Fit:
        if self.refusal:
            return Fit("never", cause=self.refusal)
        down = self.down and f"the site cannot be used at present: {self.down}"
        if self._has_room_in_pool and not (down or self.limited or self.deferred):
            return Fit("now", unmet=self.unmet_labels)
        if self.load is None or self.requirements is None:
            return Fit("later", cause=down or "the cluster has not been listed yet", unmet=self.unmet_labels)
        fit = self.load.checker.fit(self.requirements, self.detours)
        if fit.when == "never":
            if not self.outdated:
                return fit
            causes = filter(None, (down, "its listing is out of date", fit.cause))
            return Fit("later", fit.findings, cause="; ".join(causes))
        cause = down or self.limited or self.deferred or self._pool_obstacle or fit.cause
        return Fit(
            "later" if cause else fit.when, fit.findings, fit.best, cause, [*self.unmet_labels, *fit.unmet]
        )


class Chosen(Struct, frozen=True):
    cluster: str
    site: str
    why: str
    queue: str | None = None  # The broker must name this queue for the job.


class Impossible(Struct, frozen=True):
    why: str


class Undecided(Struct, frozen=True):
    """No cluster that could take the job can be reached, or is known well enough."""

    why: str


class Placer:
    """Chooses a cluster for each job, and reserves its resources there so that the next choice sees them."""

    def __init__(self) -> None:
        self._usual: float | None = None
        # This counts the jobs sent to each site whose inventory told nothing, so that such sites take turns.
        self._blind: Counter[str] = Counter()

    def place(
        self, pk: int, candidates: Sequence[Candidate], failed_on: str | None = None
    ) -> Chosen | Impossible | Undecided:
        """A retry goes back to the cluster that it `failed_on` only if no other can take it."""
        fits = [(candidate, candidate.fit()) for candidate in candidates]
        possible = [(candidate, fit) for candidate, fit in fits if fit.when != "never"]
        if not possible:
            return Impossible(f"no cluster can run it: {_reasons(fits)}")
        ready = [(candidate, fit) for candidate, fit in possible if _may_go(candidate, fit)]
        if not ready:
            return Undecided(f"no cluster can take it at present: {_reasons(possible)}")
        elsewhere = [
            (candidate, fit)
            for candidate, fit in (ready if failed_on else ())
            if candidate.cluster != failed_on and not (fit.best and fit.best.blocked)
        ]
        ready = elsewhere or ready
        self._average_walltime(ready[0][1])
        (candidate, fit), *others = sorted(ready, key=lambda pair: self._rank(*pair))
        why = self._why(candidate, fit, others, alone=len(candidates) == 1)
        if elsewhere:
            why = f"apart from {failed_on}, where it failed, {why}"
        if candidate.pool:
            candidate.pool.waiting_jobs += 1
            return Chosen(candidate.cluster, candidate.site, why)
        if not (candidate.load and candidate.requirements and fit.best):
            self._blind[candidate.site] += 1
            return Chosen(candidate.cluster, candidate.site, why)
        option = fit.best.option
        candidate.load.reserve(pk, option, candidate.requirements.copies)
        candidate.load.open_jobs += 1
        if option.detour:
            return Chosen(
                candidate.cluster,
                candidate.site,
                f"{why}; it goes to the queue {option.queue}, since the default cannot run it",
                option.queue,
            )
        return Chosen(candidate.cluster, candidate.site, why)

    def _average_walltime(self, fit: Fit) -> None:
        if fit.best and (walltime := fit.best.option.walltime):
            self._usual = walltime if self._usual is None else 0.95 * self._usual + 0.05 * walltime

    def _rank(self, candidate: Candidate, fit: Fit) -> tuple[int, bool, int, float]:
        if pool := candidate.pool:
            # A pool's allocation that already runs is preferred to one that has yet to be asked for.
            rounds = (pool.used_cpus + pool.waiting_jobs - pool.free_cpus) / (
                pool.cpus * pool.max_allocations
            )
            blocked = bool(pool.problem or (fit.best and fit.best.blocked))
            return RANK[fit.when], blocked, len(fit.unmet), rounds * (self._usual or _USUAL_SECONDS)
        if not (candidate.load and candidate.requirements and fit.best):
            return RANK[fit.when], True, len(fit.unmet), _BLIND_WAIT + self._blind[candidate.site]
        wait = candidate.load.wait(
            fit.best.option, candidate.requirements.copies, self._usual or _USUAL_SECONDS
        )
        # A stopped queue or a dead node may stay so for days, which no preference is worth.
        return RANK[fit.when], fit.best.blocked, len(fit.unmet), wait

    def _why(self, chosen: Candidate, fit: Fit, others: Sequence[tuple[Candidate, Fit]], alone: bool) -> str:
        if not others:
            return f"{chosen.cluster} is the only cluster that {'matches' if alone else 'can take it'}"
        ours, theirs = self._rank(chosen, fit), self._rank(*others[0])
        if ours[0] < theirs[0]:
            return f"{chosen.cluster} is the only cluster that can start it now"
        if ours[1] == theirs[1] and ours[2] < theirs[2]:
            merit = "meets more of its preferences"
        else:
            merit = "is the least loaded" if fit.when == "now" else "has the shortest expected wait"
        if fit.when == "now":
            return f"of the clusters that can start it now, {chosen.cluster} {merit}"
        return f"no cluster can start it now, and {chosen.cluster} {merit}"


def _may_go(candidate: Candidate, fit: Fit) -> bool:
    if candidate.down:
        return False
    if fit.best:
        # A queue that the job did not ask for, and that is shut, may be shut for good.
        return not (fit.best.option.detour and fit.best.blocked)
    # With a stale inventory that rules the job out, wait for a fresh one: neither reject nor place it.
    return not (candidate.outdated and candidate.load)


def urgency(candidates: Sequence[Candidate]) -> int:
    """The sort key in a burst. Jobs with few clusters to choose from go first, before others fill them."""
    return sum(candidate.fit().when != "never" for candidate in candidates)


def unmet(wanted: Mapping[str, str], labels: Mapping[str, str]) -> list[str]:
    return [f"{key}={value}" for key, value in wanted.items() if labels.get(key) != value]


def _reasons(fits: Sequence[tuple[Candidate, Fit]]) -> str:
    text = "; ".join(f"{candidate.cluster} ({fit.summary})" for candidate, fit in fits)
    return text if len(text) <= _MAX_REASON_CHARS else text[:_MAX_REASON_CHARS] + "…"
