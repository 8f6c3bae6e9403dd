"""Run cases of large or faulty work, each on a worker of its own with SQLite and 2 GB of address space."""

import argparse

import uvloop

from benchmarks.scale import faults, large, requests
from benchmarks.scale.stage import SLURM
from broker.worker.log_format import quieten_libraries
from sandbox import Sandbox

CASES = {
    case.__name__.replace("_", "-"): case
    for case in (
        requests.long_number,
        requests.repeated_directive,
        requests.explain_flood,
        requests.usage_flood,
        large.cancel_array,
        large.barrier,
        large.priority,
        large.updates,
        large.many_tenants,
        faults.hung_workdir,
        faults.hung_log,
        faults.full_queue,
        faults.lost_majority,
        faults.oversized_events,
        faults.memory_alarm,
        faults.failing_sacct,
        large.down_site,
        large.backlog,
    )
}


def _shown(value):
    if isinstance(value, list):
        return ", ".join(map(_shown, value))
    return f"{value:,.1f}" if isinstance(value, float) else str(value)


def run(box, name, fraction):
    print(f"{name} at {fraction:g} of its size: {CASES[name].__doc__.splitlines()[0]}", flush=True)
    for label, value in uvloop.run(CASES[name](box, fraction)).items():
        print(f"  {label:60} {_shown(value)}", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("names", nargs="+", choices=["all", *CASES])
    parser.add_argument("--fraction", type=float, nargs="+", default=[0.1, 1], help="of the full size")
    options = parser.parse_args()
    quieten_libraries()
    with Sandbox.temporary({"slurm": SLURM}) as box:
        box.start("rabbitmq", "slurm")
        for name in CASES if "all" in options.names else options.names:
            for fraction in options.fraction:
                run(box, name, fraction)


if __name__ == "__main__":
    main()
