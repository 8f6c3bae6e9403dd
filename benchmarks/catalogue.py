"""The benchmarks by name, with their units, and the Slurm that they run on."""

from benchmarks import burst, dashboard, http, interfaces, latency, lives, load, placement, pools, usage

BENCHMARKS = {
    "burst": (burst.slurm, "jobs a second"),
    "burst-apart": (burst.apart, "jobs a second"),
    "burst-sge": (burst.gridengine, "jobs a second"),
    "distant": (burst.distant, "jobs a second"),
    "short-jobs": (lives.measure, "jobs a second"),
    "one-job": (latency.one_job, "ms"),
    "job-end": (latency.job_end, "s"),
    "intake": (load.intake, "requests a second"),
    "http": (http.measure, "jobs a second"),
    "interfaces": (interfaces.measure, "ms"),
    "wait-many": (interfaces.wait_many, "ms"),
    "dashboard": (dashboard.measure, "ms"),
    "usage": (usage.measure, "ms"),
    "cancel": (latency.cancel, "s"),
    "live-jobs": (load.live_jobs, "as named"),
    "whole-lives": (load.whole_lives, "as named"),
    "idle": (load.idle, "% of a core"),
    "pools": (pools.rates, "jobs a second"),
    "pool-slots": (pools.slots, "as named"),
    "pool-large": (pools.large, "as named"),
    "placement": (placement.measure, "s"),
}
# With no accounting the scheduler is at its fastest, which is the hardest case for a ratio.
# MessageTimeout is put back to Slurm's default, which the sandbox halves. With both cores busy, a node can
# exceed the shorter one, and then reports its job 15 s late.
SLURM = {"accounting": False, "min_job_age": 2, "extra_conf": "MessageTimeout=10"}
