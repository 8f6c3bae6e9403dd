"""What a scheduler's executor provides: commands to run, and how to read their output.

Batching, the run lock, the wrapper and the outcome are shared by all schedulers. An executor opens no
connection itself. Its coroutines are handed a `RunCommand`, so the same code works over SSH and on
recordings.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import ClassVar, Literal

from msgspec import Struct

from broker.config import Cluster
from broker.jobs.evidence import Accepted as Accepted
from broker.jobs.evidence import Deferred as Deferred
from broker.jobs.evidence import Rejected as Rejected
from broker.jobs.evidence import SchedulerRow
from broker.jobs.evidence import SubmitResult as SubmitResult
from broker.jobs.evidence import Unclear as Unclear
from broker.jobs.model import Numbering as Numbering
from broker.messages.job import Changes, Job
from broker.messages.records import Usage
from broker.messages.states import Code, Refusal


class CommandResult(Struct, frozen=True):
    """A command that ran to its end. Bytes that are not UTF-8 have been replaced."""

    status: int
    stdout: str
    stderr: str

    @property
    def words(self) -> str:
        """What the command said, for a message."""
        return (self.stderr.strip() or self.stdout.strip() or f"exit status {self.status}")[-2000:]

    def checked(self) -> str:
        """The standard output. Raises a SchedulerError if the command failed."""
        if self.status:
            raise SchedulerError(self.words)
        return self.stdout


# Runs one line of POSIX sh on the login node, with no input and under a time limit. `$me` is the login's
# name, and `$spool` the site's directory. Each call that a query makes counts against the site's
# `queries_per_minute`. If the connection is lost or the time runs out, the call raises an exception.
RunCommand = Callable[[str], Awaitable[CommandResult]]


class SchedulerError(Exception):
    """The scheduler gave no complete answer, so nothing may be concluded."""


class Indexes(Struct, frozen=True):
    """An array's tasks, as the user numbers them: ascending, and a `range` where they are evenly spaced."""

    values: Sequence[int]
    max_running: int | None = None
    piece: bool = False  # These are not the array as it was written, but a part or a renumbering of it.


class Directives(Struct, kw_only=True):
    """What a script's leading directives ask for.

    The wrapper changes directory and opens the files, so that a duplicate cannot truncate them. Paths are
    `str.format` templates over {id}, {array_id}, {full_id}, {index}, {name}, {node} and {user}; numbers
    take `:04`.
    """

    options: list[list[str]] = []  # These are the words of each directive that is left to the scheduler.
    name: str | None = None
    workdir: str | None = None  # This is plain text, not a template.
    stdin: str | None = None
    stdout: str | None = None
    stderr: str | None = None
    join: bool = False  # Standard error goes where standard output goes.
    append: bool = False
    login_appends: bool = False  # The login's variables ask for that, which a request can overrule.
    shell: str | None = None  # This is the interpreter that a directive names.
    into_directories: bool = False  # An output path may name a directory, for files like NAME.oID.TASK.
    task_suffix: str = ""  # This template is added to the output paths if the job is an array.
    hold: bool = False
    array: Indexes | None = None
    env: dict[str, str] = {}  # The wrapper sets these, and the request's own variables override them.


class SubmitSpec(Struct, kw_only=True):
    """One job to submit. Where the request and a directive disagree, the request's value is here."""

    job: Job
    directives: Directives
    tag: str  # It has TAG_LENGTH characters of `[a-z0-9-]`, and starts with a letter and a dash.
    name: str
    workdir: str  # This path is absolute.
    log_dir: str  # The scheduler's own output files go in this private directory. The path is absolute.
    hold: bool
    array: Indexes | None
    has_bash: bool = True  # The cluster has /bin/bash.


TAG_LENGTH = 27
TAG_PATTERN = rf"[a-z]-[a-z0-9-]{{{TAG_LENGTH - 2}}}"
_PLAIN = re.compile(r"[\w.,:=@%+/^-]+")


class SubmitCommand(Struct, kw_only=True):
    argv: list[str]  # The path of the batch script is added to it.
    header: list[str] = []  # These directive lines go at the top of the batch script.
    numbering: Numbering = Numbering()
    # A file in the `log_dir` that the scheduler must be able to open, and that is made at submission.
    log: str = ""
    # Commands for the batch script, in the language of the shell that the scheduler reads it with.
    commands: list[str] = []
    # Lines of sh that the wrapper runs first. They may change its hb_ variables, and export the job's.
    launch: list[str] = []
    max_running: int | None = None  # An array's throttle, if a directive other than the array's own gives it.
    append: bool = False  # An option of the scheduler's asks that the job's logs be appended to.


def is_plain(word: str) -> bool:
    """Whether an argument arrives unchanged through a site's wrapper that passes it on without quotes."""
    return _PLAIN.fullmatch(word) is not None


def refuse_fields(job: Job, where: str, *fields: str) -> None:
    """Raise an `unsupported` Refusal if the job sets one of these fields, such as `resources.gpus`."""
    for field in fields:
        if attrgetter(field)(job):
            raise Refusal(Code.UNSUPPORTED, f"`{field}` cannot be used {where}")


class Target(Struct, frozen=True):
    """A job or a whole array, or with `index` (the scheduler's numbering) one task."""

    native_id: str
    index: int | None = None


class AccountingQuery(Struct, frozen=True):
    """A job to look up in accounting. With no `native_id` its submission is unconfirmed."""

    tag: str
    native_id: str | None
    since: float  # The job was submitted after this time, by the cluster's clock.
    log_dir: str = ""  # This is the `log_dir` of its `SubmitSpec`, relative to the directory `$spool`.
    # A row with this id and no tag is this job's only if it was submitted between these two times.
    submitted: tuple[float, float] | None = None


class JobShell(Struct, frozen=True, kw_only=True):
    """What the wrapper must know about life inside a job. Each expression is the inside of "…" in sh."""

    native_id: str  # This must give exactly the id in `Accepted` and `SchedulerRow`, with no comma or slash.
    own_id: str  # This gives the {id} of output paths.
    # This gives their {full_id}, which on PBS is `7.server`, or `7[3].server` for a task.
    full_id: str = "$hb_id"
    index: str  # This gives the scheduler's own index of an array task.
    submit_dir_variable: str  # The wrapper sets it to the working directory, for scripts that `cd` to it.
    reserved_exits: tuple[int, ...] = ()  # The scheduler acts on these exit codes, so it is given 1 instead.
    obeys_first_line: bool = False  # The batch script always runs under the program that its `#!` names.
    # The scheduler cannot signal the script alone, so the wrapper watches the spool for signals.
    signals_by_file: bool = False
    path_commands: tuple[str, ...] = ()  # These commands can tell a job the path from which it was submitted.
    # These variables count a job's CPUs. In a pooled job they are set to its own share.
    cpu_variables: tuple[str, ...] = ()
    # A command that succeeds if the wrapper gets CONT before any signal that could end this job's script.
    warns_of_stop: str = "false"
    after_update: str = ""  # These lines of sh mend the environment of a job that has been updated.


def usage_of(rows: Iterable[SchedulerRow]) -> dict[Target, Usage]:
    return {
        Target(row.native_id, index): row.usage
        for row in rows
        if row.usage
        for index in row.indexes or (None,)
    }


def literal(text: str) -> str:
    """Escape text for a path's template, in which braces mark fields."""
    return text.replace("{", "{{").replace("}", "}}")


class Executor(ABC):
    # POSIX sh, run once per shell after the site's `setup`. It unsets variables that break a submission. If
    # it names the submit command in $hb_submit_command, batches may run under a quicker shell than bash.
    prelude: ClassVar[str] = ""
    # POSIX sh, run before every other command. It unsets variables that would hide jobs from a query.
    # Submitted jobs still inherit them.
    query_prelude: ClassVar[str] = ""
    job_shell: ClassVar[JobShell]
    # For each of `account`, `queue` and `qos`, the option with which a directive sets it.
    field_options: ClassVar[Mapping[str, str]] = {}
    # How the answers of `version` begin for the releases that have passed the conformance suite.
    tried_versions: ClassVar[tuple[str, ...]] = ()
    # POSIX sh that sets $hb_through to the command or function through which the submit command is run.
    submit_prelude: str = "hb_through=exec"
    # What the submit command says when the login has too many jobs queued, and when an array is too large or
    # its indexes too high. Both `grep -E` and Python must be able to read these patterns.
    cap_refusal: ClassVar[str] = ""
    array_refusal: ClassVar[str] = ""
    tasks_count_as_jobs: ClassVar[bool] = True  # Each task of an array counts towards a cap on queued jobs.
    requeues: ClassVar[bool] = True  # A job may set `requeue`.

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster

    def directives(self, script: str) -> Directives:
        """Read the leading directives. Raises an `invalid` or `unsupported` Refusal that names one."""
        return Directives()

    def apply_login(self, found: Directives, variables: Mapping[str, str]) -> None:
        """Change the directives as the login's environment variables would. Raises a Refusal."""
        return

    def chosen_fields(self, job: Job, found: Directives) -> set[str]:
        """Which of `account`, `queue` and `qos` the job has settled, so that no default may replace them."""
        options = {words[0].partition("=")[0] for words in found.options}
        directed = {field for field, option in self.field_options.items() if option in options}
        return directed | {field for field in ("account", "queue", "qos") if getattr(job, field)}

    def pool_amounts(self, option: list[str], job: Job) -> Mapping[str, int | None] | None:
        """What one of the `Directives.options` asks of a pool, or None if a pool cannot honour it.

        The keys are `cpus`, `memory`, `memory_per_cpu`, `gpus`, `walltime`, `nodes` and `tasks`. Sizes are in
        bytes and times in seconds. An amount that cannot be read is None.
        """
        return None

    def refused_at_cap(self, words: str) -> bool:
        return bool(self.cap_refusal and re.search(self.cap_refusal, words))

    def refused_array(self, words: str) -> bool:
        return bool(self.array_refusal and re.search(self.array_refusal, words))

    def array_variables(self, indexes: Sequence[int]) -> Mapping[str, str]:
        """The scheduler's variables about an array with these indexes, each as a word of sh.

        A script gets them if the scheduler has only a piece of its array, or has other numbers for the tasks.
        """
        return {}

    def for_wrappers(self, submission: SubmitCommand) -> SubmitCommand:
        """Return the submission with options that need shell quoting moved from `argv` to the header.

        A site may put a script of its own around the submit command, and that script may lose the quoting.
        """
        return submission

    @abstractmethod
    def submission(self, spec: SubmitSpec) -> SubmitCommand:
        """Build the submit command, with no I/O.

        Raises an `unsupported` Refusal, which names the field, for what this scheduler cannot do.
        """

    @abstractmethod
    def submit_result(self, output: CommandResult) -> SubmitResult:
        """What the submit command's output means."""

    @abstractmethod
    async def queue(self, run: RunCommand, prefix: str, known: Sequence[str]) -> list[SchedulerRow]:
        """Every job of this login that the scheduler still shows and whose tag starts with `prefix`.

        `known` are the ids that the broker follows. A job with one of them is listed too, with whatever tag
        it has or none. The answer is complete, or SchedulerError is raised. A job whose row cannot be read is
        BUSY, never left out.
        """

    async def history(self, run: RunCommand, queries: Sequence[AccountingQuery]) -> list[SchedulerRow]:
        """What accounting has on jobs that are not in the queue: the latest attempt of each.

        Empty where the site keeps none. Raises SchedulerError if it keeps some but cannot be asked now.
        """
        return []

    async def usage(
        self, run: RunCommand, queries: Sequence[AccountingQuery]
    ) -> Mapping[Target, Usage] | None:
        """What finished jobs and tasks consumed, leaving out those that accounting has not caught up with.

        None if the site keeps no accounting. By default, the usage is taken from the rows of `history`.
        """
        if type(self).history is Executor.history:
            return None
        return usage_of(await self.history(run, queries))

    @abstractmethod
    async def control(
        self, run: RunCommand, action: Literal["cancel", "hold", "release"], targets: Sequence[Target]
    ) -> Mapping[Target, str]:
        """Act on many jobs in few calls, and return the scheduler's words for each that it refused.

        A job that is already gone counts as refused. Raises SchedulerError if the scheduler is away.
        """

    async def update(
        self, run: RunCommand, native_id: str, job: Job, changes: Changes, query: RunCommand | None = None
    ) -> None:
        """Apply `changes` alone to the submitted `job`. Raises a Refusal in the scheduler's words.

        It reads the job through `query`, with a line that is the same for every job, so that many updates
        share one query, which counts only once against `queries_per_minute`.
        """
        raise Refusal(Code.UNSUPPORTED, "this scheduler cannot change a job that it has taken")

    @abstractmethod
    async def version(self, run: RunCommand) -> str | None:
        """The scheduler's name and version, or None if the commands there are not this scheduler's."""

    def signal_command(self, target: Target, signal: str) -> list[str]:
        """The command that signals a job's batch script. Not used with `signals_by_file`."""
        raise NotImplementedError
