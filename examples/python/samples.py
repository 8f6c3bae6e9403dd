"""Aligns and counts 40 samples on two clusters, and carries on through failures.

    python samples.py RUN_ID FIRST_CLUSTER SECOND_CLUSTER STORE [--align SCRIPT] [--samples N] [--walltime T]

A sample whose node fails, that runs out of time or memory, or that exits with 75 is retried with no help.
After any other failure, mend the cause and run `hpc-broker rerun --label run=RUN_ID`. Then start this program
again, and it waits for the new jobs.
"""

import argparse
import sys
from pathlib import Path

from broker import After, BlockingClient, Input, Job, Output, Reason, Resources, Retry, State

ALIGN = 'seq "$SAMPLE" > reads.txt\n'
COUNT = "wc -l < aligned/reads.txt > count.txt\n"
SUM_UP = """awk '{ sum += $1 } END { print sum, "reads in", NR, "samples" }' */count.txt\n"""
RETRY = Retry(
    max=3,
    on=[Reason.NODE_FAILURE, Reason.PREEMPTED, Reason.OUT_OF_MEMORY, Reason.TIME_LIMIT],
    exit_codes=[75],
    max_memory="2G",
    max_walltime="1h",
)

parser = argparse.ArgumentParser()
for name in ("run_id", "first_cluster", "second_cluster", "store"):
    parser.add_argument(name)
parser.add_argument("--align", type=Path, help="a script that writes reads.txt for $SAMPLE")
parser.add_argument("--samples", type=int, default=40)
parser.add_argument("--walltime", default="10m")
args = parser.parse_args()
labels = {"run": args.run_id}

jobs, counted = {}, []
for sample in range(1, args.samples + 1):
    align, count = f"{args.run_id}-align-{sample}", f"{args.run_id}-count-{sample}"
    here, there = (args.first_cluster, args.second_cluster)[:: 1 if sample % 2 else -1]
    jobs[align] = Job(
        script=args.align.read_text() if args.align else ALIGN,
        cluster=here,
        env={"SAMPLE": str(sample)},
        resources=Resources(memory="200M", walltime=args.walltime),
        retry=RETRY,
        requeue=False,  # The broker decides what runs again.
        outputs=[Output(glob="reads.txt", store=args.store, only_on_success=True)],
        labels=labels,
    )
    jobs[count] = Job(
        script=COUNT,
        cluster=there,
        after=[After(job_id=align)],
        inputs=[Input(path="aligned/", from_job=align)],
        retry=RETRY,
        outputs=[Output(glob="count.txt", store=args.store)],
        labels=labels,
    )
    counted.append(count)
jobs[f"{args.run_id}-sum"] = Job(
    script=SUM_UP,
    after=[After(job_id=count) for count in counted],
    inputs=[Input(path=f"{count}/", from_job=count) for count in counted],
    labels=labels,
)

with BlockingClient() as client:
    for answer in client.submit_many(jobs):
        if isinstance(answer, Exception):
            sys.exit(f"error: {answer}")
    ended = client.wait_many(job.job_id for job in client.list(labels=labels) if not job.rerun_as)
    for job in ended:
        for attempt in job.attempts[:-1]:
            print(job.job_id, "was retried after", attempt.reason)
    if failed := [job for job in ended if job.state is not State.COMPLETED]:
        sys.exit("\n".join(f"{job.job_id} {job.state}: {job.message}" for job in failed))
    print(
        client.logs(next(job.job_id for job in ended if "-sum" in job.job_id[len(args.run_id) :])).text,
        end="",
    )
