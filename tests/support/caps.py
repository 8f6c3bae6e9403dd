"""A sweep through a real scheduler's caps, whichever scheduler it is."""


async def sweep(rig, variable, indexes, jobs, **job):
    """Run an array over the range `indexes` beside so many plain jobs, and check that each runs once.

    `variable` is the one in which the scheduler gives a task its index.
    """
    log = f"~/{rig.names.namespace}.log"
    array = {"start": indexes.start, "end": indexes[-1], "step": indexes.step}
    whole = await rig.submit(f'echo "${variable}=$HPC_ARRAY_INDEX" >>{log}', array=array, **job)
    plain = [await rig.submit(f'echo "$HPC_JOB_ID" >>{log}; sleep 1', **job) for _ in range(jobs)]
    ends = [await rig.end(job_id, timeout=180) for job_id in (whole, *plain)]

    assert [(end.state, end.message) for end in ends if end.state != "completed"] == []
    assert ends[0].tasks == {"completed": len(indexes)}
    ran = (await rig.sh(f"cat {log}; rm {log}")).split()
    assert sorted(ran) == sorted([*plain, *(f"{index}={index}" for index in indexes)])
