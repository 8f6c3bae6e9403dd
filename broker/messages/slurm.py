"""The `job.slurm` section: options of sbatch that the other schedulers have no equivalent for."""

from typing import Annotated, Literal

from msgspec import Meta

from broker.messages import units
from broker.messages.fields import (
    _END,
    PATTERN_MEANINGS,
    Count,
    Duration,
    ShortText,
    Size,
    Strict,
    Time,
    Word,
    doc,
)


def _form(pattern: str, meaning: str, max_length: int = 1024) -> Meta:
    anchored = f"^(?:{pattern}){_END}"
    PATTERN_MEANINGS[anchored] = meaning
    return Meta(pattern=anchored, max_length=max_length)


_CONDITION = r"(?:singleton|(?:after|afterany|afterburstbuffer|aftercorr|afternotok|afterok)(?::[0-9_+]+)+)"
_SPREAD = r"(?:\*|block|cyclic|fcyclic)"

# A slash is not allowed, because sbatch would then read the list from a file.
Hosts = Annotated[str, _form(r"[A-Za-z0-9_][A-Za-z0-9_.,\[\]-]*", "node names, such as `n[1-4],gpu1`", 32768)]
Features = Annotated[
    str, _form(r"[A-Za-z0-9_(\[][A-Za-z0-9_.:=+,&|*!()\[\]-]*", "features, such as `fast&(ib|opa)`")
]
Dependency = Annotated[
    str, _form(rf"{_CONDITION}(?:[,?]{_CONDITION})*", "conditions, such as `afterok:12:13,singleton`", 32768)
]
Distribution = Annotated[
    str,
    _form(
        rf"(?:\*|block|cyclic|arbitrary)(?::{_SPREAD}){{0,2}}(?:,(?:Pack|NoPack))?",
        "a distribution, such as `block`, `cyclic:block` or `block:block,Pack`",
    ),
]
Setting = Annotated[
    str, _form(r"[A-Za-z0-9_][A-Za-z0-9_.:=,*-]*", "letters, digits and `_.:=,*-`, such as `map_mem:0,1`")
]
NetworkOption = Annotated[
    str, _form(r"[A-Za-z][A-Za-z0-9_]*(?:=[A-Za-z0-9_.:-]+)?", "one `option` or `option=value`", 128)
]
Resource = Annotated[
    str, _form(r"[A-Za-z][A-Za-z0-9_.-]*(?::[A-Za-z0-9_][A-Za-z0-9_.-]*)?", "a `name` or `name:type`", 128)
]
SixteenBit = Annotated[int, Meta(ge=1, le=65533)]  # Slurm stores these in 16 bits, and would overflow.
Interval = Annotated[int, Meta(ge=0, le=65533)]
MailEvent = Literal[
    "requeue", "invalid_depend", "stage_out", "array_tasks",
    "time_limit", "time_limit_90", "time_limit_80", "time_limit_50",
]  # fmt: skip


class WarningSignal(Strict, kw_only=True):
    """A signal ahead of the time limit. Slurm may send it up to a minute early."""

    signal: Annotated[Literal["HUP", "INT", "QUIT", "USR1", "USR2", "ALRM", "TERM"], doc("The signal.")]
    before: Annotated[Duration, doc("How long before the limit; at most 18:12:15.")] = "00:01:00"
    to: Annotated[Literal["script", "steps"], doc("Who gets it: the script, or its `srun` steps.")] = "script"

    def __post_init__(self) -> None:
        self.before = units.canonical_duration("before", self.before) or self.before
        if units.parse_duration(self.before) > 65535:
            raise ValueError("`before` is at most 18:12:15")


class Switches(Strict, kw_only=True):
    """Keeps the job's nodes close together in the network."""

    count: Annotated[Count, doc("The most leaf switches that the nodes may span.")]
    wait: Annotated[Duration | None, doc("How long to wait for that before starting anyway.")] = None

    def __post_init__(self) -> None:
        self.wait = units.canonical_duration("wait", self.wait)


class SlurmOptions(Strict, kw_only=True):
    """What is particular to Slurm. Other schedulers ignore it."""

    comment: Annotated[ShortText | None, doc("The job's comment in Slurm.")] = None
    wckey: Annotated[Word | None, doc("The workload characterisation key.")] = None
    licenses: Annotated[dict[Word, Count], Meta(max_length=64), doc("Licences, each with its count.")] = {}
    dependency: Annotated[
        Dependency | None, doc("Slurm's own dependency, on native ids. For the broker's jobs use `after`.")
    ] = None
    deadline: Annotated[Time | None, doc("Give the job up if it cannot end by this time.")] = None
    min_walltime: Annotated[Duration | None, doc("The shortest time limit that will do.")] = None
    warning: Annotated[WarningSignal | None, doc("A signal ahead of the time limit.")] = None
    nice: Annotated[
        Annotated[int, Meta(ge=-2147483645, le=2147483645)] | None,
        doc("Instead of `job.priority`, over Slurm's whole range: higher starts later."),
    ] = None
    absolute_priority: Annotated[
        Annotated[int, Meta(ge=1, le=4294967293)] | None, doc("The priority itself, for Slurm's operators.")
    ] = None

    constraint: Annotated[Features | None, doc("Features that the nodes must have.")] = None
    nodelist: Annotated[Hosts | None, doc("Nodes that the job must get.")] = None
    exclude: Annotated[Hosts | None, doc("Nodes that the job must not get.")] = None
    contiguous: Annotated[bool | None, doc("Whether the nodes must be consecutive.")] = None
    switches: Annotated[Switches | None, doc("The most switches to span, and how long to wait.")] = None
    network: Annotated[
        list[NetworkOption],
        Meta(max_length=32),
        doc("Interconnect options: `system` or `blade` on Aries; such as `job_vni` on Slingshot."),
    ] = []
    gres: Annotated[
        dict[Resource, Annotated[int, Meta(ge=1, le=2**53)]],
        Meta(max_length=64),
        doc("Generic resources per node, such as `craynetwork`, `mps` (a share of a GPU) or `gpu:a100`."),
    ] = {}
    gpu_type: Annotated[Word | None, doc("The type of the GPUs in `resources.gpus`.")] = None

    sockets_per_node: Annotated[SixteenBit | None, doc("Only nodes with at least so many sockets.")] = None
    cores_per_socket: Annotated[
        SixteenBit | None, doc("Only nodes with at least so many cores a socket.")
    ] = None
    threads_per_core: Annotated[SixteenBit | None, doc("The threads to use on each core.")] = None
    min_cpus_per_node: Annotated[SixteenBit | None, doc("The fewest CPUs on each node.")] = None
    memory_per_cpu: Annotated[Size | None, doc("Instead of `resources.memory`: memory per CPU.")] = None
    memory_per_gpu: Annotated[Size | None, doc("Instead of `resources.memory`: memory per GPU.")] = None
    tmp_disk: Annotated[Size | None, doc("The least temporary disk on each node.")] = None

    distribution: Annotated[Distribution | None, doc("How tasks spread over nodes, sockets, cores.")] = None
    plane_size: Annotated[SixteenBit | None, doc("Instead of `distribution`: blocks of so many tasks.")] = (
        None
    )
    memory_bind: Annotated[Setting | None, doc("How tasks are bound to memory, such as `local`.")] = None
    gpu_bind: Annotated[Setting | None, doc("How tasks are bound to GPUs, such as `closest`.")] = None
    sharing: Annotated[
        Literal["oversubscribe", "user", "mcs"] | None,
        doc("Instead of `job.exclusive`: share CPUs too, or share nodes only within the user or MCS label."),
    ] = None
    overcommit: Annotated[bool | None, doc("Whether a CPU may have more than one task.")] = None

    kill_on_node_failure: Annotated[bool | None, doc("Whether the job ends when one node fails.")] = None
    wait_all_nodes: Annotated[bool | None, doc("Whether the script waits for every node to boot.")] = None
    reboot: Annotated[bool | None, doc("Whether to reboot the nodes first, for administrators.")] = None
    open_mode: Annotated[
        Literal["append", "truncate"] | None, doc("What happens to output files that exist.")
    ] = None
    mail_on: Annotated[list[MailEvent], Meta(max_length=8), doc("More events to add to `mail.on`.")] = []
    profile: Annotated[
        list[Literal["all", "none", "energy", "task", "lustre", "network"]],
        Meta(max_length=6),
        doc("What the profiling plugin records."),
    ] = []
    sample_seconds: Annotated[
        dict[Literal["task", "energy", "network", "filesystem"], Interval],
        doc("Seconds between accounting samples, by kind; 0 turns sampling off."),
    ] = {}

    def __post_init__(self) -> None:
        self.min_walltime = units.canonical_duration("min_walltime", self.min_walltime)
        self.memory_per_cpu = units.canonical_size("memory_per_cpu", self.memory_per_cpu)
        self.memory_per_gpu = units.canonical_size("memory_per_gpu", self.memory_per_gpu)
        self.tmp_disk = units.canonical_size("tmp_disk", self.tmp_disk)
        self.deadline = units.canonical_time("deadline", self.deadline)
        if self.memory_per_cpu and self.memory_per_gpu:
            raise ValueError("give `memory_per_cpu` or `memory_per_gpu`, not both")
        if self.distribution and self.plane_size:
            raise ValueError("give `distribution` or `plane_size`, not both")
