"""When and how a job that has failed is to be run again."""

from typing import Annotated

from msgspec import Meta

from broker.messages import units
from broker.messages.fields import Duration, Size, Strict, doc
from broker.messages.states import Reason

MAX_RETRIES = 100
_DEFAULT_FACTOR = 2.0

Factor = Annotated[float, Meta(ge=1, le=100)]
# Unlike a time limit, a delay may be zero.
_NO_DELAY = ("0s", "0m", "0:00:00", "00:00:00", "PT0S")
Delay = Annotated[
    str,
    Meta(
        max_length=64,
        examples=["30s"],
        extra_json_schema={"if": {"enum": list(_NO_DELAY)}, "else": units.DURATION_SCHEMA},
    ),
]


class Retry(Strict, kw_only=True):
    """Runs a job, or a task of an array, again after a failure of a kind that is named here."""

    max: Annotated[int, Meta(ge=0, le=MAX_RETRIES), doc("The most retries, besides the first attempt.")] = 3
    on: Annotated[
        list[Reason],
        Meta(max_length=32),
        doc("The reasons to retry. With neither this nor `exit_codes`: `node_failure` and `preempted`."),
    ] = []
    exit_codes: Annotated[
        list[Annotated[int, Meta(ge=1, le=255)]],
        Meta(max_length=255),
        doc("The script's own exit codes to retry."),
    ] = []
    delay: Annotated[
        Delay | None, doc("The wait before the first retry. It doubles with each further one.")
    ] = None
    memory_factor: Annotated[Factor, doc("Multiplies memory after `out_of_memory`.")] = _DEFAULT_FACTOR
    max_memory: Annotated[Size | None, doc("The most memory per node that a retry may ask for.")] = None
    walltime_factor: Annotated[Factor, doc("Multiplies the limit after `time_limit`.")] = _DEFAULT_FACTOR
    max_walltime: Annotated[Duration | None, doc("The longest time limit that a retry may ask for.")] = None
    elsewhere: Annotated[bool, doc("Whether a job that the broker placed may be placed again.")] = False

    def __post_init__(self) -> None:
        self.on, self.exit_codes = sorted(set(self.on)), sorted(set(self.exit_codes))
        if self.delay in _NO_DELAY:
            self.delay = None
        self.delay = units.canonical_duration("delay", self.delay)
        self.max_memory = units.canonical_size("max_memory", self.max_memory)
        self.max_walltime = units.canonical_duration("max_walltime", self.max_walltime)
        # msgspec leaves a default out only if it is the very same object, and equal jobs must hash alike.
        for name in ("memory_factor", "walltime_factor"):
            value = float(getattr(self, name))
            setattr(self, name, _DEFAULT_FACTOR if value == _DEFAULT_FACTOR else value)
