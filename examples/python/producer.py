"""Runs a script as a job, waits for its end, and exits with its code.

    python producer.py JOB_ID SCRIPT [--cluster NAME]

Started again with the same id and script, it waits for the same job: nothing runs twice.
RabbitMQ's address comes from HPC_BROKER_AMQP_URL or broker.toml.
"""

import argparse
import asyncio
import sys
from pathlib import Path

from broker import Client, ClientError, Refusal, State


async def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("job_id")
    parser.add_argument("script", type=Path)
    parser.add_argument("--cluster")
    parser.add_argument("--tenant", default="default")
    parser.add_argument("--namespace")
    args = parser.parse_args()

    job = {"script": args.script.read_text(encoding="utf-8"), "cluster": args.cluster}
    async with Client(tenant=args.tenant, namespace=args.namespace) as client:
        await client.submit(args.job_id, job)
        ended = await client.wait(args.job_id)
    print(ended.job_id, ended.state)
    return 0 if ended.state is State.COMPLETED else ended.exit_code or 1


try:
    sys.exit(asyncio.run(main()))
except (Refusal, ClientError) as error:
    sys.exit(f"error: {error}")
