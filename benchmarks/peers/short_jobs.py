"""Time HyperQueue or Parsl on many short jobs, with workers that are already up, and print the seconds.

Usage: short_jobs.py hyperqueue|parsl JOBS SLOTS DIRECTORY. Each job is `bash job.sh` in that directory, with
output files of its own. HyperQueue listens on every address, so run this in a network namespace.
"""

import sys
import time
from pathlib import Path

peer, jobs, slots, directory = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4])
WARM_UP = 200


def hyperqueue():
    """All tasks go in one job, which is its fastest way."""
    from hyperqueue import Job
    from hyperqueue.cluster import LocalCluster, WorkerConfig

    with LocalCluster(str(directory / "server"), WorkerConfig(cores=slots)) as cluster:
        client = cluster.client()
        for name, count in (("warm", WARM_UP), ("timed", jobs)):
            began, job = time.time(), Job(default_workdir=directory)
            for number in range(count):
                files = {"stdout": f"{name}{number}.out", "stderr": f"{name}{number}.err"}
                job.program(["bash", "job.sh"], **files)
            client.wait_for_jobs([client.submit(job)])
        return time.time() - began


def parsl():
    """A `bash_app` runs its text with bash, so that text is the script itself."""
    import parsl
    from parsl.executors import HighThroughputExecutor
    from parsl.providers import LocalProvider

    @parsl.bash_app
    def job(script, stdout, stderr):
        return script

    executor = HighThroughputExecutor(
        address="127.0.0.1",
        max_workers_per_node=slots,
        cores_per_worker=1e-6,
        prefetch_capacity=slots,
        encrypted=False,
        provider=LocalProvider(init_blocks=1, max_blocks=1),
    )
    config = parsl.Config(
        executors=[executor], run_dir=str(directory / "runs"), strategy="none", initialize_logging=False
    )
    script = (directory / "job.sh").read_text()
    with parsl.load(config):
        while sum(one["worker_count"] for one in executor.connected_managers()) < slots:
            time.sleep(0.2)
        for name, count in (("warm", WARM_UP), ("timed", jobs)):
            began, stem = time.time(), directory / name
            futures = [job(script, stdout=f"{stem}{n}.out", stderr=f"{stem}{n}.err") for n in range(count)]
            for future in futures:
                future.result()
            if name == "warm":
                time.sleep(10)  # Its workers are counted before they have all finished starting.
        return time.time() - began


print({"hyperqueue": hyperqueue, "parsl": parsl}[peer]())
