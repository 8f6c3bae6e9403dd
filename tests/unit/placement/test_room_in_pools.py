"""Placing jobs that would run in a pool."""

from collections import Counter

from broker.config import Pool
from broker.placement.ranking import Candidate, Placer
from broker.placement.requirements import Requirements


def candidate(name, cpus, **counts):
    pool = Pool(cpus=cpus, walltime="1h").describe("p")
    for field, count in counts.items():
        setattr(pool, field, count)
    needs = Requirements(copies=0, pool="p", pool_cpus=1)
    return Candidate(cluster=name, site=name, requirements=needs, pool=pool)


def test_free_room_in_a_running_pool_is_used_first_and_then_pools_fill_by_their_size():
    candidates = [candidate("full", 30, used_cpus=30), candidate("free", 10, free_cpus=10)]
    assert [one.fit().when for one in candidates] == ["later", "now"]
    placer = Placer()
    chosen = [placer.place(pk, candidates).cluster for pk in range(410)]
    assert chosen[:10] == ["free"] * 10
    assert abs(Counter(chosen[10:])["full"] - 300) <= 10


def test_a_pool_whose_allocations_fail_comes_last():
    candidates = [
        candidate("broken", 100, problem="refused"),
        candidate("busy", 1, used_cpus=1, waiting_jobs=9),
    ]
    assert Placer().place(1, candidates).cluster == "busy"
