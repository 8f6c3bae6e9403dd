"""Apart from the rest, because Slurm counts limits in minutes and looks at them twice a minute."""

import asyncio


async def test_a_time_limit_is_a_failure_even_if_the_script_then_exits_with_zero(site):
    scripts = ["sleep 600", "trap 'exit 0' TERM USR1 USR2 XCPU; sleep 600 & wait"]
    ends = await asyncio.gather(*(site.run(s, resources={"walltime": "3s"}, timeout=200) for s in scripts))

    assert [(end.state, end.reason) for end in ends] == [("failed", "time_limit")] * 2
    assert all(end.exit_code != 0 and "running" in site.events.states(end.job_id) for end in ends)
