"""What is particular to Torque, on recordings of it."""

import pytest

from broker.executors.interface import Rejected
from broker.messages.states import Refusal
from tests.unit.executors.pbs_family.recorder import played
from tests.unit.executors.recorder import by_index


@pytest.fixture(params=["torque"], ids=["on_torque"])
def site(request):
    with played(request.param, request) as site:
        yield site


async def test_several_node_requests_run_as_one_job(site):
    gpu = {"ppn": 2, "gpus": 2, "gpu_mode": "exclusive_process"}
    section = {"nodes": [gpu, {"host": "cn02"}], "resources": {"qos": "low"}}
    job = await site.submit("sleep 600", torque=section, resources={"cpus_per_task": 3}, exclusive=True)
    record = (await site.seen(running=[job]))[job].record
    assert (set(record.nodes.split(",")), record.cpus, record.gpus, record.qos) == (
        {"gpu01", "cn02"},
        5,
        2,
        "low",
    )
    shown = await site.shown(job)
    assert shown["Resource_List.nodes"] == "1:ppn=2:gpus=2:exclusive_process+cn02:ppn=3"
    assert shown["node_exclusive"] == "True"


async def test_what_no_node_has_is_rejected(site):
    for fields, words in (
        ({"torque": {"nodes": [{"mics": 1}]}}, "feasible nodes"),
        ({"torque": {"nodes": [{"properties": ["nosuch"]}]}}, "feasible nodes"),
        ({"queue": "route", "resources": {"walltime": "100h"}}, "rejected by all possible destinations"),
        ({"script": "#PBS -W depend=afterok:99999\ntrue"}, "Invalid Job Dependency"),
    ):
        receipt = await site.offer(**fields)
        assert isinstance(receipt, Rejected) and words in receipt.message


async def test_indexes_beyond_the_servers_are_renumbered(site):
    array = await site.submit(array={"start": 99_998, "end": 100_002, "step": 2}, hold=True)
    numbering = site.last.submission.numbering
    rows = await site.until(site.poll, lambda rows: len(rows[array]) == 3)
    assert [numbering.offset + numbering.scale * i for i in by_index(rows[array])] == [
        99_998,
        100_000,
        100_002,
    ]
    with pytest.raises(Refusal, match=r"changes\.queue"):
        await site.update(array, queue="short")


async def test_without_keep_completed_a_job_just_goes(site):
    with site.forgetful():
        job = await site.submit("exit 3")
        await site.until(site.poll, lambda rows: not rows[job])
        assert await site.executor.usage(site.run, site.queries(job)) is None
