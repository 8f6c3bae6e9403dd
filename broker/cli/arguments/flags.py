"""The options that describe a job, and the fields of a request that they stand for."""

import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

from broker.cli.arguments import items, local_files, short_forms, values
from broker.cli.arguments.descriptions import described
from broker.cli.arguments.options import UsageError
from broker.messages.files import Output
from broker.messages.job import Job, Resources
from broker.messages.retry import Retry
from broker.messages.software import Container

Fields = dict[str, Any]

_JOB, _RESOURCES, _FILES = (Group.create_ordered(title) for title in ("The job", "Resources", "Files"))
_FETCH = re.compile(r"(?:(?P<path>[^:]+)=)?(?P<store>[\w-]+):(?P<key>.+)")
_FROM_JOB = re.compile(r"(?:(?P<path>[^:]+)=)?(?P<job_id>[\w-]+)(?::(?P<output>.+))?")

_Count = Annotated[int | None, Parameter(metavar="N")]
_Name = Annotated[str | None, Parameter(metavar="NAME")]
_Path = Annotated[str | None, Parameter(metavar="PATH")]
_Several = Annotated[tuple[str, ...], Parameter(show_default=False)]
_Pairs = Annotated[_Several, Parameter(metavar="KEY=VALUE")]
Queue = Annotated[_Name, Parameter(alias=("--partition", "-q", "-p"))]


@Parameter(name="*", group=_RESOURCES)
@dataclass(frozen=True, kw_only=True)
class ResourceFlags:
    nodes: Annotated[_Count, Parameter(alias="-N"), described(Resources, "nodes")] = None
    max_nodes: Annotated[_Count, described(Resources, "max_nodes")] = None
    tasks: Annotated[_Count, Parameter(alias=("--ntasks", "-n")), described(Resources, "tasks")] = None
    tasks_per_node: Annotated[
        _Count, Parameter(alias="--ntasks-per-node"), described(Resources, "tasks_per_node")
    ] = None
    tasks_per_socket: Annotated[_Count, described(Resources, "tasks_per_socket")] = None
    tasks_per_core: Annotated[_Count, described(Resources, "tasks_per_core")] = None
    cpus_per_task: Annotated[_Count, Parameter(alias="--cpus"), described(Resources, "cpus_per_task")] = None
    memory: Annotated[
        str | None,
        Parameter(alias="--mem", metavar="SIZE", converter=short_forms.memory),
        described(Resources, "memory"),
    ] = None
    gpus: Annotated[_Count, described(Resources, "gpus")] = None
    walltime: Annotated[
        str | None,
        Parameter(alias=("--time", "-t"), metavar="SPAN", converter=short_forms.walltime),
        described(Resources, "walltime"),
    ] = None

    def fields(self) -> Fields:
        return given(resources=given(**asdict(self)))


@Parameter(name="*", group=_JOB)
@dataclass(frozen=True, kw_only=True)
class JobFlags:
    cluster: Annotated[values.Cluster, described(Job, "cluster")] = None
    selector: Annotated[_Pairs, described(Job, "selector")] = ()
    prefer: Annotated[_Pairs, described(Job, "prefer")] = ()
    name: Annotated[_Name, Parameter(alias=("--job-name", "-J")), described(Job, "name")] = None
    queue: Annotated[Queue, described(Job, "queue")] = None
    pool: Annotated[_Name, described(Job, "pool")] = None
    account: Annotated[_Name, Parameter(alias="-A"), described(Job, "account")] = None
    qos: Annotated[_Name, described(Job, "qos")] = None
    reservation: Annotated[_Name, described(Job, "reservation")] = None
    label: Annotated[values.Labels, described(Job, "labels")] = ()
    env: Annotated[_Several, Parameter(alias="-e", metavar="KEY[=VALUE]")] = ()
    "A variable for the script. Without a value, it is taken from this shell."
    arg: Annotated[_Several, Parameter(metavar="TEXT", allow_leading_hyphen=True)] = ()
    "An argument for the script."
    module: Annotated[_Several, Parameter(metavar="NAME")] = ()
    "A module to load before the script."
    container: Annotated[str | None, Parameter(metavar="IMAGE"), described(Container, "image")] = None
    mount: Annotated[_Several, Parameter(metavar="SOURCE[:/TARGET][:ro]")] = ()
    "A path to make visible in the container."
    items: Annotated[Path | None, Parameter(metavar="FILE")] = None
    "Run once per item: JSON objects with `args` and `env`, or a .csv file whose columns are variables."
    array: Annotated[str | None, Parameter(alias="-a", metavar="INDEXES")] = None
    "Run once per index, such as 0-99, 0-99:2 or 4,8,12. Add %10 to run at most 10 at once."
    after: Annotated[_Several, Parameter(metavar="JOB_ID[:ON]")] = ()
    "Wait until that job has `completed` (the default), `failed` or `ended`."
    hold: Annotated[bool, described(Job, "hold")] = False
    start_at: values.Moment = None
    "Start no sooner than this time, or this long from now."
    exclusive: Annotated[bool, described(Job, "exclusive")] = False
    requeue: Annotated[bool | None, Parameter(negative="--no-requeue"), described(Job, "requeue")] = None
    priority: Annotated[_Count, described(Job, "priority")] = None
    retry: Annotated[_Count, described(Retry, "max")] = None
    retry_on: Annotated[_Several, Parameter(metavar="REASON|CODE")] = ()
    "The reasons and exit codes to retry, such as time_limit,75. Default: node_failure,preempted."
    retry_delay: Annotated[str | None, Parameter(metavar="SPAN"), described(Retry, "delay")] = None
    max_memory: Annotated[str | None, Parameter(metavar="SIZE"), described(Retry, "max_memory")] = None
    max_walltime: Annotated[str | None, Parameter(metavar="SPAN"), described(Retry, "max_walltime")] = None
    retry_elsewhere: Annotated[bool, described(Retry, "elsewhere")] = False
    max_queue_time: Annotated[str | None, Parameter(metavar="SPAN"), described(Job, "max_queue_time")] = None
    set: Annotated[_Several, Parameter(metavar="FIELD=VALUE")] = ()
    "Any other field, as text or JSON, such as `slurm.constraint=avx2`."

    def fields(self) -> Fields:
        inherited = [name for name in self.env if "=" not in name]
        if missing := [name for name in inherited if name not in os.environ]:
            raise UsageError(f"--env {missing[0]}: there is no such variable here; give KEY=VALUE")
        env = dict(pair.split("=", 1) for pair in self.env if "=" in pair)
        parents = (parent.partition(":") for parent in values.items(self.after))
        array: Fields = {} if self.array is None else {**values.array(self.array)}
        if self.items:
            array["items"] = items.read(self.items)
        fields = given(
            cluster=self.cluster,
            selector=values.pairs("--selector", self.selector),
            prefer=values.pairs("--prefer", self.prefer),
            name=self.name,
            queue=self.queue,
            pool=self.pool,
            account=self.account,
            qos=self.qos,
            reservation=self.reservation,
            labels=values.pairs("--label", self.label),
            env={name: os.environ[name] for name in inherited} | env,
            args=list(self.arg),
            modules=[name for text in self.module for name in re.findall(r"[^\s,]+", text)],
            container=given(image=self.container, mounts=list(self.mount)),
            array=array,
            after=[{"job_id": job_id, "on": on.lower() or "completed"} for job_id, _, on in parents],
            hold=self.hold or None,
            start_at=values.moment("--start-at", self.start_at, ahead=True),
            exclusive=self.exclusive or None,
            requeue=self.requeue,
            priority=self.priority,
            retry=self._retry(),
            max_queue_time=self.max_queue_time,
        )
        if not all(values.items(self.after)):
            raise UsageError("--after needs a job id")
        for path, text in values.pairs("--set", self.set).items():
            fields = merged(fields, _nested(path, text))
        return fields

    def _retry(self) -> Fields:
        causes = [cause.lower().replace("-", "_") for cause in values.items(self.retry_on)]
        return given(
            max=self.retry,
            on=[cause for cause in causes if not cause.isdecimal()],
            exit_codes=[int(cause) for cause in causes if cause.isdecimal()],
            delay=self.retry_delay,
            max_memory=self.max_memory,
            max_walltime=self.max_walltime,
            elsewhere=self.retry_elsewhere or None,
        )


@Parameter(name="*", group=_FILES)
@dataclass(frozen=True, kw_only=True)
class FileFlags:
    input: Annotated[tuple[Path, ...], Parameter(alias="-i", metavar="FILE", show_default=False)] = ()
    "Send this local file or folder into the working directory."
    fetch: Annotated[_Several, Parameter(metavar="[PATH=]STORE:KEY")] = ()
    "Fetch this from a store first. A folder's key ends in `/`."
    from_job: Annotated[_Several, Parameter(metavar="[PATH=]JOB_ID[:OUTPUT]")] = ()
    "Wait for that job to complete, and fetch its outputs, or one file or folder of them."
    output: Annotated[_Several, Parameter(metavar="STORE:GLOB")] = ()
    "Put these files in a store when the job ends."
    required_output: Annotated[_Several, Parameter(metavar="STORE:GLOB")] = ()
    "Like --output, but the job fails if no file matches."
    only_on_success: Annotated[bool, described(Output, "only_on_success")] = False
    output_prefix: Annotated[_Path, described(Output, "prefix")] = None
    remove_workdir: Annotated[bool, described(Job, "remove_workdir")] = False
    workdir: Annotated[_Path, Parameter(alias="--chdir"), described(Job, "workdir")] = None
    stdin: Annotated[_Path, described(Job, "stdin")] = None
    stdout: Annotated[_Path, described(Job, "stdout")] = None
    stderr: Annotated[_Path, described(Job, "stderr")] = None

    def fields(self) -> Fields:
        if (self.output_prefix or self.only_on_success) and not (self.output or self.required_output):
            raise UsageError(
                f"{'--output-prefix' if self.output_prefix else '--only-on-success'} needs --output"
            )
        shared = given(prefix=self.output_prefix, only_on_success=self.only_on_success or None)
        outputs = [_collected(output) | shared for output in self.output]
        outputs += [_collected(output) | shared | {"required": True} for output in self.required_output]
        from_parents = [_from_parent(text) for text in self.from_job]
        inputs = [*local_files.inputs(self.input), *map(_fetched, self.fetch)]
        paths: set[str] = set()
        for path in (entry["path"] for entry in inputs):
            if path in paths:
                raise UsageError(f"two inputs would both become {path!r} in the working directory")
            paths.add(path)
        return given(
            inputs=[*from_parents, *inputs],
            outputs=outputs,
            remove_workdir=self.remove_workdir or None,
            workdir=self.workdir,
            stdin=self.stdin,
            stdout=self.stdout,
            stderr=self.stderr,
        )


def given(**fields: object) -> Fields:
    return {name: value for name, value in fields.items() if value not in (None, [], {})}


def merged(base: Fields, over: Fields) -> Fields:
    """Return `base` with `over` applied. Tables and lists are combined, except for `array` and `args`."""
    result = dict(base)
    for name, value in over.items():
        old = base.get(name)
        if isinstance(old, dict) and isinstance(value, dict) and name != "array":
            value = merged(old, value)
        elif isinstance(old, list) and isinstance(value, list) and name != "args":
            value = old + value
        result[name] = value
    return result


def _nested(path: str, text: str) -> Fields:
    try:
        value = values.JSON.decode(text)
    except (ValueError, RecursionError):
        value = text
    first, *inner = path.split(".")
    for name in reversed(inner):
        value = {name: value}
    return {first: value}


def _fetched(given: str) -> Fields:
    match = _FETCH.fullmatch(given)
    if not match:
        raise UsageError(f"--fetch takes [PATH=]STORE:KEY, such as results:case7/mesh/, not {given!r}")
    key = match["key"]
    path = match["path"] or key.rstrip("/").rpartition("/")[2]
    if key.endswith("/"):
        path = path.removesuffix("/") + "/"
    return {"path": path, "store": match["store"], "key": key}


def _from_parent(text: str) -> Fields:
    match = _FROM_JOB.fullmatch(text)
    if not match:
        raise UsageError(f"--from-job takes [PATH=]JOB_ID[:OUTPUT], such as in/=mesh:out/, not {text!r}")
    return given(
        path=match["path"] or match["output"] or "./", from_job=match["job_id"], output=match["output"]
    )


def _collected(output: str) -> Fields:
    store, _, glob = output.partition(":")
    if not glob:
        raise UsageError(
            f"--output takes STORE:GLOB, such as 'results:out/*.nc', not {output!r}; "
            "--stdout names the file for standard output"
        )
    return given(store=store, glob=glob)
