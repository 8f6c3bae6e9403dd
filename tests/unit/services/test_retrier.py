from types import SimpleNamespace

from broker import config
from broker.executors.registry import executor_for
from broker.jobs import allocations
from broker.messages.job import Job
from broker.services.site.retrier import Retrier
from tests.support import records


async def test_a_job_whose_phase_changes_while_its_request_is_read_still_gets_a_plan():
    """Without a plan, the logs of the failed attempt keep their names and the retry overwrites them."""
    table, job = records.accepted()
    allocation = records.send(table, job)

    async def read(_, pks):
        allocations.adopt(table, job, allocation, "1")
        return dict.fromkeys(pks, Job(script="true"))

    table.database = SimpleNamespace(read=read)
    executor = executor_for(config.Cluster(scheduler="slurm", host="login"))
    retrier = Retrier(SimpleNamespace(table=table, executor=executor))
    assert list(await retrier._plans([job])) == [job.pk]
