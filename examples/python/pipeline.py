"""Computes on one cluster and sums up on another, with the files passing through a store.

    python pipeline.py RUN_ID FIRST_CLUSTER SECOND_CLUSTER STORE

Both jobs are submitted at once, and the broker holds the second until the first has completed. So this
program need not stay: started again with the same RUN_ID, it picks up the same two jobs.
"""

import argparse
import sys

from broker import After, Array, BlockingClient, Input, Job, Output, State

SQUARE = """\
mkdir -p squares
echo $((HPC_ARRAY_INDEX * HPC_ARRAY_INDEX)) > "squares/$HPC_ARRAY_INDEX.txt"
"""
ADD_UP = """\
awk '{ sum += $1 } END { print "the sum of the squares is", sum }' squares/*.txt
"""

parser = argparse.ArgumentParser()
for name in ("run_id", "first_cluster", "second_cluster", "store"):
    parser.add_argument(name)
args = parser.parse_args()
square_id, add_id = f"{args.run_id}-square", f"{args.run_id}-add"

square = Job(
    script=SQUARE,
    cluster=args.first_cluster,
    array=Array(start=1, end=4),
    outputs=[Output(glob="squares/*.txt", store=args.store, prefix=f"{args.run_id}/")],
)
add_up = Job(
    script=ADD_UP,
    cluster=args.second_cluster,
    after=[After(job_id=square_id)],
    inputs=[Input(path="squares/", store=args.store, key=f"{args.run_id}/squares/")],
)

with BlockingClient() as client:
    client.submit(square_id, square)
    client.submit(add_id, add_up)
    for job in client.wait_many([square_id, add_id]):
        print(job.job_id, job.state, "on", job.cluster)
        if job.state is not State.COMPLETED:
            sys.exit(f"error: {job.message or job.reason or job.state}")
    print(client.logs(add_id).text, end="")
