"""What a producer asks to have run."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from copy import copy
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, field

from broker.messages import index_ranges, units
from broker.messages.fields import (
    MAX_INDEX,
    Amount,
    Count,
    Duration,
    Index,
    JobId,
    Labels,
    Line,
    Module,
    Name,
    ShortText,
    Size,
    Strict,
    Text,
    Time,
    Variable,
    Word,
    doc,
)
from broker.messages.files import Input, Output
from broker.messages.pbs import PbsOptions
from broker.messages.retry import Retry
from broker.messages.sge import SgeOptions
from broker.messages.slurm import SlurmOptions
from broker.messages.software import Container
from broker.messages.torque import TorqueOptions

MAX_SCRIPT_BYTES = 4 * 1024**2
# Linux refuses to start a program with an argument or variable over 128 KiB, or with over 2 MiB of them.
MAX_VALUE_BYTES = 127 * 1024
MAX_VALUES_BYTES = 1024**2
MAX_TASKS = 100_000

_BLANKS_BEFORE_SHEBANG = re.compile(r"\A\s+(?=#!)")


class Resources(Strict, kw_only=True):
    """What the job needs. What is left out comes from the script's directives or the site's defaults."""

    nodes: Annotated[Count | None, doc("Nodes, or the fewest that will do if `max_nodes` is given.")] = None
    max_nodes: Annotated[Count | None, doc("The most nodes that the job can use.")] = None
    tasks: Annotated[Count | None, doc("Tasks (MPI ranks) in all.")] = None
    tasks_per_node: Annotated[Count | None, doc("Tasks on each node.")] = None
    tasks_per_socket: Annotated[Count | None, doc("The most tasks on each socket.")] = None
    tasks_per_core: Annotated[Count | None, doc("The most tasks on each core.")] = None
    cpus_per_task: Annotated[Count | None, doc("CPUs (threads) for each task.")] = None
    memory: Annotated[Size | None, doc("Memory per node. `8G`, `8GB` and `8GiB` all mean 8 * 1024^3.")] = None
    gpus: Annotated[Amount | None, doc("GPUs per node.")] = None
    walltime: Annotated[Duration | None, doc("The time limit: `[D-]H:MM:SS`, `1h30m` or ISO 8601.")] = None

    def __post_init__(self) -> None:
        self.memory = units.canonical_size("memory", self.memory)
        self.walltime = units.canonical_duration("walltime", self.walltime)
        if self.nodes and self.max_nodes and self.max_nodes < self.nodes:
            raise ValueError("`max_nodes` is below `nodes`")

    def over(self, base: "Resources") -> "Resources":
        """Return `base` with the values that are set here."""
        return Resources(**{**msgspec.to_builtins(base), **msgspec.to_builtins(self)})


def _check_sizes(env: dict[str, str], args: list[str], room: int = MAX_VALUES_BYTES) -> int:
    """Return how many bytes of the room are left."""
    sizes = [len(value.encode()) for value in (*env, *env.values(), *args)]
    if sizes and (max(sizes) > MAX_VALUE_BYTES or sum(sizes) > room):
        raise ValueError("`env` and `args` hold at most 127 KiB per value and 1 MiB in all")
    return room - sum(sizes)


class Item(Strict, kw_only=True):
    """What one task of an array gets besides the job's own `args` and `env`."""

    args: Annotated[list[Text], Meta(max_length=4096), doc("Arguments that follow the job's.")] = []
    env: Annotated[
        dict[Variable, Text], Meta(max_length=4096), doc("Variables that win over the job's.")
    ] = {}


class Array(Strict, kw_only=True):
    """Runs the script once per index, as one native array. Each task sees `HPC_ARRAY_INDEX`."""

    start: Annotated[Index, doc("The first index.")] = 0
    end: Annotated[Index | None, doc("The last index, inclusive. With `items` it may be left out.")] = None
    step: Annotated[Count, doc("The distance between indexes.")] = 1
    indexes: Annotated[
        Annotated[list[Index], Meta(min_length=1, max_length=MAX_TASKS)] | None,
        doc("Instead of `start`, `end` and `step`: the indexes themselves, in any order. Each runs once."),
    ] = None
    max_running: Annotated[Count | None, doc("The most tasks that may run at once.")] = None
    items: Annotated[
        list[Item],
        Meta(max_length=MAX_TASKS),
        doc("Each task's own `args` and `env`, in the order of the indexes."),
    ] = []

    def __post_init__(self) -> None:
        if self.indexes is not None:
            if self.end is not None or (self.start, self.step) != (0, 1):
                raise ValueError("give `indexes`, or `start`, `end` and `step`, not both")
            if self.items:
                if not len(self.items) == len(self.indexes) == len(set(self.indexes)):
                    raise ValueError("`indexes` must have one different index for each of `items`")
                by_index = dict(zip(self.indexes, self.items, strict=True))
                self.items = [by_index[index] for index in sorted(by_index)]
            self.indexes = sorted(set(self.indexes))
        elif self.end is None and not self.items:
            raise ValueError("an array needs either `end` or `indexes`, unless it has `items`")
        elif self.end is not None and self.end < self.start:
            raise ValueError("`end` is below `start`")
        values = self.values()
        if len(values) > MAX_TASKS:
            raise ValueError(f"`array` has at most {MAX_TASKS:,} tasks")
        if self.items and len(self.items) != len(values):
            raise ValueError(f"there are {len(self.items):,} `items` for {len(values):,} indexes")
        if values and values[-1] > MAX_INDEX:
            raise ValueError(f"`items` would need indexes over {MAX_INDEX:,}")

    def values(self) -> Sequence[int]:
        """Return the indexes in ascending order, as a `range` if they are evenly spaced."""
        if self.indexes is not None:
            return index_ranges.compact(self.indexes)
        end = self.start + (len(self.items) - 1) * self.step if self.end is None else self.end
        return range(self.start, end + 1, self.step)

    def items_by_index(self) -> dict[int, Item]:
        return dict(zip(self.values(), self.items, strict=False))

    def only(self, indexes: Iterable[int]) -> "Array":
        """Return an array of only these tasks, each of which keeps its index and its item."""
        chosen, items = sorted(set(indexes)), self.items_by_index()
        kept = [items[index] for index in chosen] if items else []
        return Array(indexes=chosen, max_running=self.max_running, items=kept)


class After(Strict, kw_only=True, gc=False):
    """A job that must end first, on any cluster."""

    job_id: Annotated[JobId, doc("The parent job.")]
    on: Annotated[Literal["completed", "failed", "ended"], doc("How it must end.")] = "completed"


Parents = Annotated[list[After], Meta(max_length=10_000)]


class Mail(Strict, kw_only=True):
    """Mail that the scheduler sends about the job."""

    to: Annotated[Word, doc("The address.")]
    on: Annotated[list[Literal["begin", "end", "fail"]], Meta(min_length=1), doc("When to send it.")]


class Job(Strict, kw_only=True):
    """A script and how to run it. Fields win over the script's own directives."""

    script: Annotated[Text, doc("The script. With no shebang it runs under bash. At most 4 MiB.")]
    cluster: Annotated[Name | None, doc("Where to run it. Left out, the broker chooses.")] = None
    selector: Annotated[Labels, doc("Labels that the chosen cluster must have.")] = {}
    prefer: Annotated[Labels, doc("Labels that the chosen cluster should have, if there is a choice.")] = {}
    name: Annotated[ShortText | None, doc("The name that the scheduler shows. Default: the `job_id`.")] = None
    queue: Annotated[Line | None, doc("The queue or partition.")] = None
    pool: Annotated[
        Name | None, doc("A pool of the cluster to run in, instead of a scheduler job of its own.")
    ] = None
    account: Annotated[Line | None, doc("The account to charge.")] = None
    qos: Annotated[Line | None, doc("The quality of service.")] = None
    reservation: Annotated[Line | None, doc("The reservation to run in.")] = None
    resources: Annotated[Resources, doc("What the job needs.")] = field(default_factory=Resources)
    env: Annotated[dict[Variable, Text], Meta(max_length=4096), doc("Variables for the script.")] = {}
    args: Annotated[list[Text], Meta(max_length=4096), doc("Arguments for the script.")] = []
    modules: Annotated[
        list[Module],
        Meta(max_length=64),
        doc("Modules to load first. A cluster may have its own names for them."),
    ] = []
    container: Annotated[Container | None, doc("Runs the script in a container.")] = None
    workdir: Annotated[
        Line | None,
        doc(
            "The working directory, made if missing; relative to the login's home. "
            "Default: `~/hpc-jobs/<namespace>/<tenant>/<job_id>`."
        ),
    ] = None
    stdin: Annotated[Line | None, doc("A file for standard input, relative to the working directory.")] = None
    stdout: Annotated[
        Line | None,
        doc("The file for standard output. In an array, `{index}` is the task. Default: `<job_id>.out`."),
    ] = None
    stderr: Annotated[Line | None, doc("The file for standard error, likewise. Default: `<job_id>.err`.")] = (
        None
    )
    hold: Annotated[bool | None, doc("Submit the job held, until a `release`.")] = None
    start_at: Annotated[Time | None, doc("The earliest time at which the job may start.")] = None
    mail: Annotated[Mail | None, doc("Mail from the scheduler.")] = None
    exclusive: Annotated[bool, doc("Share the nodes with no other job.")] = False
    requeue: Annotated[bool | None, doc("Whether the scheduler may run the job again after a fault.")] = None
    retry: Annotated[Retry | None, doc("When the broker is to run the job again after a failure.")] = None
    max_queue_time: Annotated[
        Duration | None,
        doc("After waiting so long, a job that the broker placed moves to a cluster that can start it now."),
    ] = None
    priority: Annotated[
        Annotated[int, Meta(ge=-1023, le=1023)] | None,
        doc("Higher starts sooner. Most sites let users go only below 0."),
    ] = None
    labels: Annotated[Labels, doc("The producer's own labels, repeated on every event.")] = {}
    array: Annotated[Array | None, doc("Makes the job an array.")] = None
    after: Annotated[Parents, doc("Jobs that must end first.")] = []
    inputs: Annotated[list[Input], Meta(max_length=10_000), doc("Files to stage in.")] = []
    outputs: Annotated[list[Output], Meta(max_length=100), doc("Files to collect.")] = []
    remove_workdir: Annotated[
        bool, doc("Remove the default working directory once the outputs are safely stored.")
    ] = False
    slurm: Annotated[SlurmOptions | None, doc("Options for Slurm only.")] = None
    pbs: Annotated[PbsOptions | None, doc("Options for OpenPBS and PBS Pro only.")] = None
    torque: Annotated[TorqueOptions | None, doc("Options for Torque only.")] = None
    sge: Annotated[SgeOptions | None, doc("Options for Grid Engine only.")] = None

    def __post_init__(self) -> None:
        script = self.script.removeprefix("\ufeff").replace("\r\n", "\n")
        if "\n" not in script:  # With bare CR line ends it would be one long comment, and exit with 0.
            script = script.replace("\r", "\n")
        self.script = _BLANKS_BEFORE_SHEBANG.sub("", script)
        if not self.script or self.script.isspace():
            raise ValueError("`script` is empty")
        if len(self.script.encode()) > MAX_SCRIPT_BYTES:
            raise ValueError("`script` is over the limit of 4 MiB; send data as `inputs`")
        room = _check_sizes(self.env, self.args)
        for item in self.array.items if self.array else ():
            _check_sizes(item.env, item.args, room)
        self.max_queue_time = units.canonical_duration("max_queue_time", self.max_queue_time)
        self.start_at = units.canonical_time("start_at", self.start_at)
        named = {item.from_job for item in self.inputs if item.from_job}
        if named and (unknown := named - {parent.job_id for parent in self.after}):
            raise ValueError(f"an input's `from_job` must also be in `after`, but {min(unknown)} is not")
        if self.remove_workdir and (self.workdir or not self.outputs):
            raise ValueError("`remove_workdir` needs `outputs`, and applies only to the default `workdir`")

    @property
    def needs_staging(self) -> bool:
        """Whether something must be brought to the cluster before the job is submitted."""
        return bool(self.inputs or (self.container and self.container.remote))

    def digest(self) -> str:
        """Return a hash that recognises a repeated submit.

        Defaults are left out and keys are sorted, so that a release that adds a field keeps the same hash.
        """
        if self.after:  # A job may have 10,000 parents, which are encoded far quicker as they are.
            (rest := copy(self)).after = []
            plain = msgspec.to_builtins(rest) | {"after": self.after}
        else:
            plain = msgspec.to_builtins(self)
        if self.array and self.array.indexes and isinstance(even := self.array.values(), range):
            # A list of evenly spaced indexes is the same job as the range.
            bounds = {"start": even.start, "end": even[-1], "step": even.step}
            plain["array"] = msgspec.to_builtins(msgspec.structs.replace(self.array, indexes=None, **bounds))
        if not plain.get("resources"):
            plain.pop("resources", None)
        return hashlib.sha256(msgspec.json.encode(plain, order="sorted")).hexdigest()


class Changes(Strict, kw_only=True):
    """What an `update` or a `rerun` changes. Everything else stays as it is."""

    cluster: Annotated[Name | None, doc("The cluster to move to, if the job has not started.")] = None
    queue: Annotated[Line | None, doc("The new queue or partition.")] = None
    qos: Annotated[Line | None, doc("The new quality of service.")] = None
    resources: Annotated[Resources, doc("The resources to change.")] = field(default_factory=Resources)

    def named(self) -> list[str]:
        """The fields that change, as a producer spells them."""
        plain = msgspec.to_builtins(self)
        resources = [f"resources.{name}" for name in plain.pop("resources", {})]
        return [*plain, *resources]

    def applied(self, to: "Job") -> "Job":
        return msgspec.structs.replace(
            to,
            cluster=self.cluster or to.cluster,
            queue=self.queue or to.queue,
            qos=self.qos or to.qos,
            resources=self.resources.over(to.resources),
        )
