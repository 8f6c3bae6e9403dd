"""The rules of placement."""

from collections import Counter
from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from broker.messages.inventory import Node, Queue
from broker.placement.capacity import ClusterCapacity
from broker.placement.cluster_view import SiteSnapshot
from broker.placement.feasibility import FeasibilityChecker
from broker.placement.inventory import Inventory, Summary, occupancy
from broker.placement.ranking import Chosen, Impossible, Placer, Undecided
from broker.placement.requirements import CPUS, GPUS, Chunk, Option, amounts
from tests.unit.placement.listings import NOW, job, outlook, slurm, slurm_node, snapshot

GPU_JOB = job(resources={"gpus": 1})


async def cluster(nodes=1, **node):
    return await slurm([slurm_node(f"n{n}", **node) for n in range(nodes)])


def place(view, *jobs):
    placer = Placer()
    return [placer.place(pk, view.candidates("default", it, NOW)) for pk, it in enumerate(jobs)]


def clusters(view, *jobs):
    return [decision.cluster for decision in place(view, *jobs)]


async def test_room_comes_before_preferences_and_preferences_before_the_wait():
    view = outlook({"big": await cluster(4), "eu": await cluster()}, eu={"labels": {"region": "eu"}})
    whole = job(resources={"cpus_per_task": 8}, prefer={"region": "eu"})
    assert clusters(view, *[whole] * 7) == ["eu", "big", "big", "big", "big", "eu", "eu"]


async def test_a_burst_is_shared_by_size():
    view = outlook({"big": await cluster(3), "small": await cluster()})
    assert Counter(clusters(view, *[job()] * 400)) == {"big": 300, "small": 100}


async def test_other_users_waiting_jobs_count():
    full = [slurm_node("n1", used=8, state="ALLOCATED")]
    view = outlook({"a": await slurm(full, jobs="PENDING|batch|8|1-5||Priority\n"), "b": await slurm(full)})
    assert set(clusters(view, *[job()] * 39)) == {"b"}


async def test_an_array_takes_room_for_each_task():
    view = outlook({"big": await cluster(100), "small": await cluster()})
    _, after = place(view, job(array={"end": 99_999}, resources={"memory": "1G"}), job())
    assert after.why == "small is the only cluster that can start it now"


async def test_room_returns_when_a_job_ends_and_is_not_counted_twice_once_listed():
    view = outlook({"a": await cluster()})
    half, account = job(resources={"cpus_per_task": 4}), view.loads["a"]

    def when():
        return view.candidates("default", half, NOW)[0].fit().when

    place(view, half, half)
    assert when() == "later"
    assert account.reconcile({0, 7}) == [7]
    assert when() == "now"
    view.learn({"a": snapshot(await cluster(used=4, state="MIXED"), shown=[0])})
    assert (account.reconcile({0}), when()) == ([], "now")


async def test_only_a_recent_listing_rejects():
    plain = await cluster()
    for state, decision in [
        (snapshot(plain), Impossible),
        (snapshot(plain, down="no route"), Impossible),
        (snapshot(plain, age=61), Undecided),
        (snapshot(plain, age=61, error="no route", down="no route"), Undecided),
        # With no listing to be had, the scheduler decides.
        (snapshot(plain, age=61, error="scontrol: not found"), Chosen),
        (SiteSnapshot(summary=Summary()), Chosen),
    ]:
        assert isinstance(place(outlook({"a": state}), GPU_JOB)[0], decision), state


async def test_a_job_waits_for_the_one_cluster_that_fits_while_that_is_down():
    view = outlook({"plain": await cluster(), "gpus": snapshot(await cluster(gpus=1), down="no route")})
    waiting, placed = place(view, GPU_JOB, job())
    assert (type(waiting), "no route" in waiting.why, placed.cluster) == (Undecided, True, "plain")


async def test_a_retry_avoids_the_cluster_where_it_failed_unless_no_other_can_take_it():
    view = outlook({"gpus": await cluster(gpus=1), "busy": await cluster(used=8, state="ALLOCATED")})
    chosen = [Placer().place(0, view.candidates("default", it, NOW), "gpus") for it in (job(), GPU_JOB)]
    assert [one.cluster for one in chosen] == ["busy", "gpus"]


async def test_another_queue_is_named_only_if_the_default_can_never_do_and_it_is_open():
    nodes = [slurm_node("n1", used=8, state="ALLOCATED"), slurm_node("g1", gpus=4, partitions="gpu")]

    async def with_gpu_queue(state):
        return outlook(
            {"a": await slurm(nodes, partitions=["batch Default=YES State=UP", f"gpu State={state}"])}
        )

    assert [it.queue for it in place(await with_gpu_queue("UP"), job(), GPU_JOB)] == [None, "gpu"]
    assert isinstance(place(await with_gpu_queue("DOWN"), GPU_JOB)[0], Undecided)


async def test_clusters_with_no_listing_take_turns():
    view = outlook({name: SiteSnapshot(summary=Summary(error="refused")) for name in "ab"})
    assert clusters(view, *[job()] * 4) == ["a", "b", "a", "b"]


async def test_a_site_at_its_limit_of_active_jobs_has_no_room():
    view = outlook({"big": await cluster(9), "small": await cluster()}, big={"max_active_jobs": 2})
    assert Counter(clusters(view, *[job()] * 10)) == {"big": 2, "small": 8}


def _fits(rooms, part):
    """By trying every way to share the pieces out."""
    need = (dict(part.each)[CPUS], dict(part.per_node).get(GPUS, 0))
    most = [min(cpus // need[0], 1 if part.apart else 9) * (gpus >= need[1]) for cpus, gpus in rooms]
    return any(
        sum(shares) == part.count and part.fewest_nodes <= sum(map(bool, shares)) <= (part.max_nodes or 9)
        for shares in product(*(range(it + 1) for it in most))
    )


@given(
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 4), st.integers(0, 2)), min_size=1, max_size=4),
    st.tuples(st.integers(1, 6), st.integers(1, 3), st.integers(0, 2)),
    st.tuples(st.booleans(), st.integers(1, 3), st.none() | st.integers(0, 1)),
)
def test_a_verdict_agrees_with_a_search_of_every_layout(machines, size, shape):
    (count, cpus, gpus), (apart, least, spare) = size, shape
    nodes = [
        Node(
            name=f"n{n}",
            state=occupancy(total, min(free, total)),
            native_state="",
            cpus=total,
            free_cpus=min(free, total),
            gpus=devices,
            queues=["q"],
        )
        for n, (total, free, devices) in enumerate(machines)
    ]
    part = Chunk(
        count=count,
        each=((CPUS, cpus),),
        per_node=amounts({GPUS: gpus}),
        apart=apart,
        min_nodes=least,
        max_nodes=None if spare is None or apart else least + spare,
    )
    floor = ClusterCapacity(Inventory(nodes=nodes, queues=[Queue(name="q", state="open", native_state="")]))
    now = _fits([(node.free_cpus, node.gpus) for node in nodes], part)
    ever = _fits([(node.cpus, node.gpus) for node in nodes], part)
    assert FeasibilityChecker(floor).finding(Option(queue="q", parts=(part,))).when == (
        "now" if now else "later" if ever else "never"
    )
