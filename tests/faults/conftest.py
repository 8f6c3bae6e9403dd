import asyncio

import pytest

pytest.register_assert_rewrite("tests.faults.bench")


@pytest.fixture(scope="module")
async def _under_way(request, servers):
    chosen = [item for item in request.session.items if item.module is request.module]
    scenarios = [item.callspec.params["outcome"] for item in chosen if "outcome" in item.fixturenames]
    tasks = {scenario: asyncio.create_task(scenario(servers)) for scenario in scenarios}
    yield tasks
    for task in tasks.values():
        task.cancel()
    await asyncio.gather(*tasks.values(), return_exceptions=True)


@pytest.fixture
def outcome(request, _under_way):
    """The task of one scenario. These mostly wait out time limits, so a module's all start together."""
    return _under_way[request.param]
