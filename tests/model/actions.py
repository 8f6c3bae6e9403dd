"""What can happen in a scenario. Each function is drawn at random, between any two steps of a worker."""

import asyncio

import msgspec

from broker.jobs.evidence import SchedulerState
from broker.messages.job import Changes, Job
from broker.messages.requests import Cancel, Hold, Release, Rerun, Submit, Update
from broker.services.site.listings import MAX_AGE
from tests.model import pools
from tests.model.scheduler import CAUGHT, KILLED
from tests.model.worker import Worker

MAX_JOBS = 10
WEIGHTS, RESTORE_WEIGHTS, POOL_WEIGHTS = {}, {}, {}
QUEUED, HELD, RUNNING = SchedulerState.QUEUED, SchedulerState.HELD, SchedulerState.RUNNING


def action(weight, weights=WEIGHTS):
    def register(function):
        weights[function] = weight
        return function

    return register


# Users do these.


@action(2)
def submit(scenario, site):
    random, requests = scenario.random, scenario.truth.requests
    for _ in range(min(random.choice([1, 1, 3]), MAX_JOBS - len(requests))):
        tasks = {"end": random.choice([1, 1, 5]), "max_running": random.choice([None, 2])}
        array = {"array": tasks} if random.random() < 0.3 else {}
        fields = {"script": "true", "cluster": site.name, "hold": random.random() < 0.2, **array}
        if random.random() < 0.4:
            delay = random.choice([None, "3s"])
            fields["retry"] = {"max": 2, "on": ["node_failure"], "exit_codes": [3], "delay": delay}
            if not scenario.pools and random.random() < 0.5:
                fields["cluster"], fields["retry"]["elsewhere"] = None, True
        if scenario.pools:
            wide = {"pool": pools.NAME, "resources": {"cpus_per_task": 2}}
            fields |= random.choice([{"pool": pools.NAME}, wide, {"resources": {"walltime": "1m"}}, {}])
        job_id = f"j{len(requests)}"
        requests[job_id] = msgspec.convert(fields, Job)
        scenario.request(Submit(job_id=job_id, job=requests[job_id]))


@action(1)
def cancel(scenario, site):
    for job_id in scenario.pick(scenario.truth.unfinished()):
        array = scenario.truth.requests[job_id].array
        index = scenario.random.choice([None, *(array.values() if array else ())])
        scenario.truth.cancelled.add((job_id, index))
        scenario.request(Cancel(job_id=job_id, indexes=None if index is None else [index]))


@action(0.5)
def hold(scenario, site):
    for job_id in scenario.pick(scenario.truth.unfinished()):
        scenario.request(Hold(job_id=job_id))


@action(1)
def release(scenario, site):
    for job_id in scenario.pick(scenario.truth.unfinished()):
        scenario.truth.released.add(job_id)
        scenario.request(Release(job_id=job_id))


@action(1)
def move(scenario, site):
    for job_id in scenario.pick(scenario.truth.unfinished()):
        scenario.request(Update(job_id=job_id, changes=Changes(cluster=site.name)))


@action(0.5)
def rerun(scenario, site):
    """The request is sent twice, and may name a job that cannot be rerun."""
    if scenario.truth.events_lag:
        return  # The promises learn of the new job from its first event.
    for job_id in scenario.pick([job_id for job_id in scenario.truth.requests if "rerun" not in job_id]):
        for _ in range(2):
            scenario.request(Rerun(job_id=job_id, request_id="again"))


# These happen to workers.


@action(0.5)
def the_worker_dies(scenario, site):
    scenario.worker.kill()
    scenario.worker = Worker(scenario)


@action(0.5)
def the_worker_freezes_and_is_replaced(scenario, site):
    frozen, scenario.worker = scenario.worker, Worker(scenario)
    frozen.awake.clear()
    scenario.former_workers.append(frozen)
    asyncio.get_running_loop().call_later(scenario.random.choice([0, 0.05, 1, 10, 30]), frozen.awake.set)


# These happen to the database, in the scenarios that have restores.


@action(0.3, RESTORE_WEIGHTS)
def a_backup_is_made(scenario, site):
    if scenario.database.publishing:
        scenario.database.back_up()


@action(0.2, RESTORE_WEIGHTS)
def the_backup_is_restored(scenario, site):
    """Producers then repeat their submits, as they are told to."""
    for worker in (scenario.worker, *scenario.former_workers):
        worker.kill()
    scenario.reached["events are lost"] += scenario.truth.events_lag
    scenario.truth.events_lag, scenario.database.publishing = False, True
    scenario.database.restore()
    scenario.worker = Worker(scenario)
    scenario.reached["a restore"] += 1
    for job_id, job in scenario.truth.requests.items():
        if (old := job_id.removesuffix("-rerun1")) == job_id:
            scenario.request(Submit(job_id=job_id, job=job))
        else:
            scenario.request(Rerun(job_id=old, request_id="again"))


@action(0.2, RESTORE_WEIGHTS)
def events_wait_in_the_database_until_it_is_lost(scenario, site):
    """The journal then lacks them too, so only the spools tell what happened."""
    if not scenario.truth.events_lag:
        scenario.truth.events_lag, scenario.database.publishing = True, False
        seconds = scenario.random.choice([1, 3, 10, 20])
        asyncio.get_running_loop().call_later(seconds, the_backup_is_restored, scenario, site)


# These happen on a cluster.


@action(0.7)
def a_submission_lands_late(scenario, site):
    for submission in scenario.pick(site.late):
        site.late.remove(submission)
        site.scheduler.accept(submission)


@action(4)
def a_job_starts(scenario, site):
    for job in scenario.pick(site.scheduler.where(QUEUED)):
        site.scheduler.start(job)


@action(2)
def a_job_exits(scenario, site):
    for job in scenario.pick(site.scheduler.where(RUNNING)):
        site.scheduler.finish(job, scenario.random.choice([0, 3]))


@action(1)
def a_job_runs_between_two_polls(scenario, site):
    for job in scenario.pick(site.scheduler.where(QUEUED)):
        site.scheduler.start(job)
        if job.state is RUNNING:
            site.scheduler.finish(job, scenario.random.choice([0, 3]))


@action(1.5)
def a_job_is_requeued(scenario, site):
    for job in scenario.pick(site.scheduler.where(RUNNING)):
        site.scheduler.requeue(job, scenario.random.choice([None, CAUGHT, KILLED]))


@action(0.5)
def a_node_fails(scenario, site):
    for job in scenario.pick(site.scheduler.where(RUNNING)):
        site.scheduler.fail_node(job)


@action(3)
def a_failed_attempt_is_requeued(scenario, site):
    """The broker has begun a retry by now, and the old job may start again before its folder is sealed."""
    truth = scenario.truth
    failed = [
        job
        for job in site.scheduler.jobs
        if job.over and job.listed and truth.of(job).latest is job
        for event in truth.changes.get((job.submission.job_id, job.index), [])[-1:]
        if event["state"] == "waiting" and event["attempt"] > job.submission.attempt
    ]
    for job in scenario.pick(failed):
        site.scheduler.revive(job)
        site.scheduler.start(job)
        scenario.reached["a failed attempt is requeued"] += 1


@action(2)
def the_scheduler_forgets_an_ended_job(scenario, site):
    for job in scenario.pick([job for job in site.scheduler.jobs if job.over and job.listed]):
        job.listed = False


@action(0.3)
def an_id_goes_to_another_user(scenario, site):
    def reuse(native_id):
        # A worker that has been frozen for so long cancels its services as soon as it wakes.
        for worker in scenario.former_workers:
            worker.kill()
        site.scheduler.reuse(native_id)
        scenario.reached["an id is reused"] += 1

    for job in scenario.pick(site.scheduler.where(QUEUED, HELD, RUNNING)):
        site.scheduler.lose(job.native_id)
        asyncio.get_running_loop().call_later(MAX_AGE + 5, reuse, job.native_id)


# These happen in pools, in the scenarios that have them.


@action(8, POOL_WEIGHTS)
def a_runner_reads_its_feed(scenario, site):
    for job in scenario.pick([job for job in site.scheduler.where(RUNNING) if job.is_pool]):
        site.scheduler.step(job)


@action(2, POOL_WEIGHTS)
def a_pooled_job_exits(scenario, site):
    for job in scenario.pick([job for job in site.scheduler.where(RUNNING) if job.is_pool]):
        site.scheduler.runners.finish(job.submission.uid, scenario.random.choice([0, 3]), 1)
