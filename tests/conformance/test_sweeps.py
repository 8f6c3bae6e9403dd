"""Items, result values, and outputs that pass from one job to the next."""

import asyncio

import pytest

pytestmark = pytest.mark.side_by_side("site")


async def test_each_task_gets_its_item_and_returns_its_value(site):
    script = 'printf \'{"args": "%s", "env": "%s"}\' "$*" "$A$B" >"$HPC_RESULT"; [ "$B" != bad ]'
    items = [{"args": ["$(x)"]}, {"env": {"A": "own", "B": "'"}}, {"env": {"B": "bad"}}]
    array = {"indexes": [9, 2, 3], "items": items}

    status = await site.run(script, args=["all"], env={"A": "job"}, array=array)

    ends = await site.client.results(status.job_id)
    assert {index: (end.state, end.result) for index, end in ends.items()} == {
        2: ("completed", {"args": "all", "env": "own'"}),
        3: ("failed", {"args": "all", "env": "jobbad"}),
        9: ("completed", {"args": "all $(x)", "env": "job"}),
    }
    assert (await site.client.get(status.job_id, index=9)).result == ends[9].result
    assert (status.state, status.result) == ("failed", None)


async def test_a_child_gets_what_its_parent_stored_and_fails_without_its_required_output(site):
    outputs = [{"glob": "out/", "store": "local", "prefix": "elsewhere/", "required": True}]
    parent = await site.submit("mkdir -p out/deep; echo 4 >out/a; echo 2 >out/deep/b", outputs=outputs)
    child = site.run(
        'cat out/a in/b one | tr -d "\\n" | tee seen >"$HPC_RESULT"',
        after=[{"job_id": parent}],
        inputs=[
            {"path": ".", "from_job": parent},
            {"path": "in/", "from_job": parent, "output": "out/deep/"},
            {"path": "one", "from_job": parent, "output": "out/a"},
        ],
        outputs=[
            {"glob": "never", "store": "local", "required": True},
            {"glob": "seen", "store": "local", "only_on_success": True},
            {"glob": "one", "store": "local"},
        ],
    )

    first, second = await asyncio.gather(site.end(parent), child)

    assert (first.state, first.result, first.result_error) == ("completed", None, None)
    assert (second.state, second.reason, second.exit_code, second.result) == (
        "failed",
        "missing_output",
        0,
        424,
    )
    assert "never" in second.message
    assert [file.path for file in second.outputs.files] == ["one"]
