"""Jobs that leave their site before they have run."""

import pytest

from broker.jobs import giving_up, moves
from broker.messages.job import Changes
from broker.messages.states import State
from tests.support.records import accepted


def test_what_made_a_job_stuck_on_one_cluster_is_forgotten_when_it_moves():
    table, job = accepted()
    job.stuck = "no node has 9 GPUs"
    moves.leave(table, job, "beta", None)
    assert job.stuck is None


@pytest.mark.parametrize("named", [False, True])
def test_giving_up_a_site_places_a_job_again_unless_an_update_has_named_its_cluster(named):
    table, job = accepted()
    job.placement = "it has the most room"
    job.changes = (Changes(cluster=job.cluster or "alpha"),) if named else ()
    giving_up.give_up(table, job, "alpha", set_aside=False, in_settings=True)
    assert (job.state is State.REJECTED) is named
