"""What is particular to OpenPBS, on recordings of it."""

import pytest

from broker.executors.interface import Rejected
from broker.jobs.evidence import Exit, SchedulerState
from tests.unit.executors.pbs_family.outcomes import outcome
from tests.unit.executors.pbs_family.recorder import played
from tests.unit.executors.recorder import by_index


@pytest.fixture(params=["pbs"], ids=["on_pbs"])
def site(request):
    with played(request.param, request) as site:
        yield site


async def test_chunks_placement_and_site_resources_arrive(site):
    section = {
        "chunks": [
            {"ncpus": 2, "ngpus": 1, "resources": {"host": "gpu01"}},
            {"count": 2, "mpiprocs": 4, "mem": "1.5G"},
        ],
        "place": {"arrangement": "vscatter", "group": "arch"},
        "resources": {"cput": "01:00:00"},
        "project": "p1",
    }
    job = await site.submit(pbs=section, exclusive=True, resources={"memory": "1G"}, hold=True)
    shown = await site.shown(job)
    assert (
        shown["Resource_List.select"]
        == "1:mem=1gb:ngpus=1:ncpus=2:host=gpu01+2:ncpus=4:mpiprocs=4:mem=1536mb"
    )
    assert shown["Resource_List.place"] == "vscatter:exclhost:group=arch"
    assert (shown["Resource_List.cput"], shown["project"]) == ("01:00:00", "p1")


async def test_old_style_directives_mix_with_fields(site):
    for directive, fields, select, place in (
        (
            "nodes=2:ppn=4,mem=4gb",
            {"resources": {"gpus": 1}},
            "2:ncpus=4:mpiprocs=4:mem=2gb:ngpus=1",
            "scatter",
        ),
        ("ncpus=4", {"exclusive": True}, "1:ncpus=4", "exclhost"),
        ("walltime=60", {"resources": {"tasks": 6}}, "6:ncpus=1:mpiprocs=1", "free"),
    ):
        shown = await site.shown(await site.submit(f"#PBS -l {directive}\ntrue", hold=True, **fields))
        assert (shown["Resource_List.select"], shown["Resource_List.place"]) == (select, place)


async def test_a_job_that_routing_drops_fails_to_launch(site):
    job = await site.submit(queue="route", resources={"walltime": "100h"})
    orphan = await site.submit("#PBS -W depend=afterok:99999\ntrue")
    rows = await site.until(site.poll, lambda rows: not rows[job] and rows[orphan][0].over)
    assert outcome(rows[orphan][0], started=False) == ("cancelled", "dependency", None)
    (row,) = await site.executor.history(site.run, site.queries(job))
    assert outcome(row, started=False) == ("failed", "launch_failure", None)
    # A job that ran is also missing from the history after `qdel -x`, so its exit record must win.
    assert outcome(row, Exit(0, 0)) == ("completed", None, 0)


async def test_without_history_running_jobs_still_show(site):
    with site.forgetful():
        job, done = await site.submit("sleep 600"), await site.submit("exit 3")
        array = await site.submit('[ "$PBS_ARRAY_INDEX" = 1 ] && sleep 600; exit 4', array={"end": 1})
        await site.until(
            site.poll,
            lambda rows: (
                [row.state for row in rows[job]] == [SchedulerState.RUNNING]
                and not rows[done]
                and [(row.indexes, row.state) for row in rows[array]] == [((1,), SchedulerState.RUNNING)]
            ),
        )
        tasks = by_index(await site.executor.history(site.run, site.queries(array)))
        assert outcome(tasks[0], Exit(4, 0)) == ("failed", "exit_code", 4)
        assert await site.executor.history(site.run, site.queries(done)) == []
        assert await site.executor.usage(site.run, site.queries(done)) is None
        assert await site.control("cancel", job, array) == {}


async def test_a_job_that_can_never_start_is_stuck(site):
    hook = "import pbs; pbs.event().reject('broken node')"
    site.admin("qmgr -c 'create hook broken event=execjob_begin'")
    try:
        install = "qmgr -c 'import hook broken application/x-python default -'"
        site.admin(f'echo "{hook}" | {install}; sleep 5')
        job, array = await site.submit(), await site.submit(array={"end": 2, "max_running": 1})
        rows = await site.seen(stuck=[job, array])
    finally:
        site.admin("qmgr -c 'delete hook broken'")
    assert outcome(rows[job], started=False) == ("failed", "launch_failure", None)
    assert "too many failed attempts" in rows[job].message


async def test_a_large_waiting_array_is_one_row(site):
    array = await site.submit(array={"start": 1, "end": 10_000}, hold=True)
    highest = await site.submit(array={"start": 2**31 - 2, "end": 2**31 - 2}, hold=True)
    numbering = site.last.submission.numbering
    rows = await site.poll()
    assert [(row.state, row.indexes) for row in rows[array]] == [(SchedulerState.HELD, range(1, 10_001))]
    assert [(i, numbering.index(i)) for i in by_index(rows[highest])] == [(0, 2**31 - 2)]
    receipt = await site.offer(array={"end": 10_000})
    assert isinstance(receipt, Rejected) and "size limit" in receipt.message


async def test_finished_jobs_are_listed_only_while_they_are_followed(site):
    job = await site.submit()
    await site.seen(over=[job])
    assert await site.executor.queue(site.run, "", []) == []
