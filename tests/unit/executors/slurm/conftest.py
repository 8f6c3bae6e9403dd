"""`site` plays a recording of each version of Slurm in turn, or makes it."""

import pytest

from broker.executors import unreadable
from tests.unit.executors.live import sandbox_cluster
from tests.unit.executors.recorder import Recorder

VERSIONS = ("22.05", "24.11", "26.05")


@pytest.fixture(
    scope="module", params=[pytest.param(it, marks=pytest.mark.xdist_group(it)) for it in VERSIONS]
)
def version(request):
    return request.param


@pytest.fixture(scope="module")
def cluster_options():
    """A file of tests that needs other settings overrides this."""
    return {}


@pytest.fixture(scope="module")
def live(version, cluster_options):
    with sandbox_cluster("slurm", release=version, **cluster_options) as cluster:
        yield cluster


@pytest.fixture
def site(live, version, request, monkeypatch):
    """A test fails if a parser reports output as unreadable, unless it takes that up with `complaints`."""
    if live:
        # Finished jobs stay in squeue for minutes, so each recording has a user of its own.
        live.account = live.sshd.account(f"u{len(list(live.sshd.homes_by_user.iterdir()))}")
    reported = []
    monkeypatch.setattr(unreadable, "report", lambda *row: reported.append(row))

    def complaints(quoting=""):
        """The commands that were reported since the last call. Each report must quote this text."""
        taken, reported[:] = reported[:], []
        assert all(quoting in text for _, text in taken), taken
        return [command for command, _ in taken]

    recorder = Recorder("slurm", request.node.originalname.removeprefix("test_"), live, version)
    recorder.complaints = complaints
    yield recorder
    recorder.by_hand("scancel --me")
    recorder.finish()
    assert not reported
