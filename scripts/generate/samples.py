"""An example of every message. They are structs, so a field that has gone cannot stay in one."""

from datetime import UTC, datetime
from typing import Any

import msgspec

from broker.messages import events, inventory, operations, replies, requests
from broker.messages.files import Input, Output
from broker.messages.job import After, Array, Changes, Item, Job, Resources
from broker.messages.records import Measure, Record, Usage
from broker.messages.software import Container
from broker.messages.states import Code, Reason, State

_MORNING = datetime(2027, 1, 5, 9, tzinfo=UTC)
_NOW = datetime(2027, 1, 5, 10, tzinfo=UTC)
_FEBRUARY = datetime(2027, 2, 1, tzinfo=UTC)
_GIB = 1024**3
_LABELS = {"study": "x"}

_ABOUT: dict[str, Any] = {
    "tenant": "default",
    "job_id": "run-42",
    "time": _NOW,
    "cluster": "alpha",
    "native_id": "4711",
    "labels": _LABELS,
}
_RUNNING: dict[str, Any] = {"seq": 3, "state": State.RUNNING, "previous": State.QUEUED, "attempt": 1}
_ENDED: dict[str, Any] = {"seq": 4, "previous": State.RUNNING, "attempt": 1}

_JOB = Job(
    script="#!/bin/bash\nsrun ./solve\n",
    cluster="alpha",
    queue="batch",
    account="physics",
    resources=Resources(nodes=2, tasks_per_node=4, memory="8G", walltime="01:00:00"),
    env={"MESH": "fine"},
    labels=_LABELS,
)
_CHANGES = Changes(resources=Resources(walltime="00:30:00"))
_FAILED = requests.Filter(states=[State.FAILED], cluster="alpha", ended_since=_MORNING)
_DRAIN = requests.Drain(cluster="alpha", reason="new file system, back on Friday", move=True)
_STARTED = events.JobState(**_ABOUT, **_RUNNING)
_STATUS = replies.JobStatus(
    name="run-42",
    accepted_at=_MORNING,
    workdir="/home/svc/hpc-jobs/hpc/default/run-42",
    record=Record(native_state="RUNNING", queue="batch", nodes="n[1-2]", started_at=_NOW),
    **_ABOUT,
    **_RUNNING,
)

# There is one example for each type, and its file is named after the type.
_TYPICAL: list[msgspec.Struct] = [
    requests.Submit(job_id="run-42", job=_JOB),
    requests.Cancel(job_id="run-42"),
    requests.Hold(job_id="run-42", request_id="hold-1", if_seq=2),
    requests.Release(job_id="run-42", request_id="release-1"),
    requests.Signal(job_id="run-42", signal="USR1", request_id="checkpoint-1"),
    requests.Update(job_id="run-42", changes=_CHANGES, request_id="shorten-1"),
    requests.Rerun(labels=_LABELS, changes=_CHANGES, request_id="mend-1"),
    requests.Get(job_id="run-42"),
    requests.List(states=[State.QUEUED, State.RUNNING], labels=_LABELS, limit=50),
    requests.History(since=_MORNING),
    requests.SumUsage(group_by=["cluster", "label:study"], since=_MORNING),
    requests.Logs(job_id="run-42", stream="stderr", offset=1024),
    requests.Fetch(job_id="run-42", path="out/"),
    requests.ListClusters(),
    requests.ListNodes(cluster="alpha"),
    requests.Explain(job_id="run-42"),
    requests.CountJobs(filter=_FAILED, action="rerun"),
    requests.Bulk(action="rerun", filter=_FAILED, request_id="mend-all-1"),
    _DRAIN,
    requests.Pause(tenant="physics", reason="a runaway pipeline"),
    requests.Resume(cluster="alpha"),
    requests.ListTenants(),
    requests.ReadAudit(job_id="run-42"),
    _STATUS,
    replies.Jobs(jobs=[_STATUS]),
    replies.Events(events=[msgspec.to_builtins(_STARTED)]),
    replies.UsageReport(
        rows=[replies.UsageRow(group={"cluster": "alpha", "label:study": "x"}, jobs=12, core_hours=96.0)]
    ),
    replies.Log(text="step 9\n", offset=1024, next_offset=1031, size=1031, end=False),
    replies.Files(
        count=1, size=3, pieces=[replies.FilePiece(path="out/energy", size=3, offset=0, base64="NDIK")]
    ),
    replies.Clusters(
        clusters=[
            inventory.ClusterInfo(
                cluster="alpha", scheduler="slurm", labels={"region": "eu"}, health="up", jobs={"running": 1}
            )
        ]
    ),
    replies.Nodes(
        cluster="alpha",
        nodes=[inventory.Node(name="n1", state="partly_used", native_state="mixed", cpus=64, free_cpus=60)],
        age_seconds=12.5,
    ),
    replies.Explanation(
        clusters=[inventory.Verdict(cluster="alpha", verdict="later", reasons=["no node has 4 free CPUs"])]
    ),
    replies.JobCount(matched=1200, states={"failed": 1200}, until=_NOW),
    replies.BulkResult(done=200, skipped=0),
    replies.Tenants(
        tenants=[
            operations.TenantInfo(
                tenant="physics",
                jobs={"running": 1},
                budget=operations.BudgetStatus(
                    per="month",
                    since=_MORNING.replace(day=1, hour=0),
                    until=_FEBRUARY,
                    core_hours=operations.Balance(limit=1000.0, used=96.0, reserved=8.0),
                ),
            )
        ]
    ),
    replies.Audit(
        entries=[
            operations.AuditEntry(
                time=_NOW,
                tenant="_",
                user="ops",
                via="amqp",
                operator=True,
                request=msgspec.to_builtins(_DRAIN),
            )
        ]
    ),
    replies.Error(code=Code.CONFLICT, message="`job_id` run-42 is taken by a different job"),
    _STARTED,
    events.TaskState(index=7, state=State.COMPLETED, exit_code=0, result={"loss": 0.25}, **_ABOUT, **_ENDED),
    events.JobUsage(
        usage=Usage(elapsed_seconds=1800.0, cpu_seconds=13900.0, rss_bytes=Measure(peak=1.5 * _GIB)), **_ABOUT
    ),
    events.JobUpdated(changes=_CHANGES, request_id="shorten-1", **_ABOUT),
    events.JobStuck(message="no node has 4 GPUs", **_ABOUT),
    events.Refused(
        tenant="default",
        time=_NOW,
        request="submit",
        job_id="run-43",
        code=Code.INVALID,
        message="Object contains unknown field `memroy` - at `$.job.resources`",
    ),
    events.TenantPaused(tenant="physics", time=_NOW, paused=True, reason="a runaway pipeline"),
    events.BudgetAlert(
        tenant="physics",
        time=_NOW,
        resource="core_hours",
        percent=80,
        limit=1000.0,
        used=700.0,
        reserved=120.0,
        until=_FEBRUARY,
    ),
    events.ClusterDrained(cluster="alpha", time=_NOW, drained=True, reason=_DRAIN.reason),
    events.ClusterHealth(cluster="alpha", site="alpha", time=_NOW, health="down", cause="Connection refused"),
    events.NodeChanged(cluster="alpha", node="n3", time=_NOW, state="offline", previous="free", note="fan"),
]

_VARIANTS: dict[str, msgspec.Struct] = {
    "submit-minimal": requests.Submit(job_id="hello", job=Job(script="echo hello\n")),
    "submit-array": requests.Submit(
        job_id="sweep", job=Job(script='./point "$HPC_ARRAY_INDEX"\n', array=Array(end=99, max_running=10))
    ),
    "submit-sweep": requests.Submit(
        job_id="rates",
        job=Job(
            script='train "$@" >"$HPC_RESULT"\n',
            container=Container(image="docker://python:3.12", mounts=["/data:/data:ro"]),
            array=Array(
                items=[Item(args=["--rate", "0.1"]), Item(args=["--rate", "0.01"], env={"SEED": "7"})]
            ),
        ),
    ),
    "submit-after": requests.Submit(
        job_id="plot-42",
        job=Job(
            script="./plot data/*.nc\n",
            selector={"region": "eu"},
            after=[After(job_id="run-42")],
            inputs=[Input(path="data/", from_job="run-42", output="out/")],
            outputs=[Output(glob="*.png", store="results")],
        ),
    ),
    "cancel-by-label": requests.Cancel(labels=_LABELS, request_id="stop-study-x"),
    "job.state-failed": events.JobState(
        state=State.FAILED, exit_code=3, reason=Reason.EXIT_CODE, **_ABOUT, **_ENDED
    ),
}


def of(kind: type[msgspec.Struct]) -> dict[str, msgspec.Struct]:
    """The examples of one type, by name."""
    name = str(kind.__struct_config__.tag)
    typical = next((sample for sample in _TYPICAL if type(sample) is kind), None)
    if typical is None:
        raise LookupError(f"{name!r} has no example: add one to {__file__}")
    variants = {variant: sample for variant, sample in _VARIANTS.items() if type(sample) is kind}
    return {name: typical} | variants
