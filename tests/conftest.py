"""The servers that tests share. HPC_TEST_SANDBOX names a running sandbox to use instead of a fresh one."""

import gc
import os
import shutil
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from sandbox import Sandbox, slurm_releases

pytest.register_assert_rewrite("tests.support")

from tests.support import Rig, Servers, forks, revisions, side_by_side  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

RELEASE = "e84dcde"
SANDBOX = "HPC_TEST_SANDBOX"
FRESH = "HPC_TEST_SANDBOX_IS_FRESH"
CONTAINERS = "SANDBOX_CONTAINERS"  # set by ./scripts/test --containers


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests that are marked `extended`")
    parser.addoption(
        "--cluster-config",
        type=Path,
        help="run tests/conformance against the clusters of this broker.toml, not the sandbox's",
    )


def pytest_configure(config):
    """Parallel test processes inherit one sandbox, in which each server starts when it is first wanted."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of some hundred workers compiles afresh
    if hasattr(config, "workerinput"):
        # Linux shares the CPU out among sessions first, and each SSH login, job and database backend is one.
        # In a single session, all the test processes and their workers would get as much as one of those.
        os.setsid()
    if CONTAINERS in os.environ:
        from sandbox import containers  # the Docker library is slow to load

        containers.stand_in()
    if SANDBOX in os.environ:
        return
    directory = Path(tempfile.mkdtemp(prefix="sandbox-"))
    directory.chmod(0o755)
    os.environ.update({SANDBOX: str(directory), FRESH: "1"})
    config.add_cleanup(lambda: shutil.rmtree(directory))
    config.add_cleanup(Sandbox(directory).stop)
    if CONTAINERS in os.environ:
        # A container lasts as long as the process that made it, and this one is the last to end.
        Sandbox(directory).start("rabbitmq", "postgres")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("extended")])
        items[:] = [item for item in items if not item.get_closest_marker("extended")]
    # A long file that started last would keep one process busy while the others had nothing to do.
    items.sort(key=lambda item: not item.get_closest_marker("slow"))
    # A real cluster may limit how many jobs of one user run at once.
    if not config.getoption("--cluster-config"):
        side_by_side.group(items)


def pytest_collection_finish():
    # What has been imported is never garbage, and each scan of it would stall some test.
    gc.freeze()


def pytest_report_header():
    return f"new sandboxes run Slurm {slurm_releases.version(slurm_releases.choose())}"


@pytest.fixture(scope="session")
def box():
    """Shared with other test processes: a test that stops or reconfigures a server starts its own."""
    return Sandbox(os.environ[SANDBOX], detached=True)


@pytest.fixture(scope="session")
def servers(box, worker_id):
    forks.start_server()
    return Servers(box, login=worker_id if FRESH in os.environ else f"p{os.getpid()}")


@pytest.fixture
async def rig(servers):
    """`await rig(...)` starts a Rig, with its arguments, that lasts to the end of the test."""
    async with AsyncExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_async_context(Rig(servers, *args, **kwargs))


@pytest.fixture(scope="session")
def release():
    """A folder with the released commit, taken from this repository's history."""
    try:
        return revisions.unpack(RELEASE)
    except LookupError as error:
        pytest.skip(str(error))
