"""Large submits give way only while another tenant has just submitted."""

from broker.api.calls import Caller, Command
from broker.consumers.batch_consumer import BATCH_BYTES
from broker.consumers.pacing import Pacing
from broker.messages.job import Job
from broker.messages.requests import Submit


def test_a_large_batch_is_followed_by_a_pause_only_just_after_the_submit_of_another_tenant():
    pacing = Pacing()

    def pause(tenant, size, now):
        command = Command(Caller(tenant, None, False), Submit(job_id="j", job=Job(script="true")), size=size)
        return pacing.pause_after([command], now - 0.125, now)

    assert [pause("noisy", BATCH_BYTES, now) for now in (10, 10.25)] == [0, 0]
    assert pause("quiet", 100, 10.5) == 0
    assert pause("noisy", 100, 10.625) == 0
    assert [pause("noisy", BATCH_BYTES, now) for now in (10.75, 11.25)] == [0.125, 0]
