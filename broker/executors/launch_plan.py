"""Merging a request with its script's directives into the plan for launching it."""

import posixpath
from collections.abc import Callable, Mapping, Sequence
from string import Formatter

from msgspec import Struct
from msgspec.structs import replace

from broker.executors import containers, pooling
from broker.executors.interface import (
    TAG_LENGTH,
    Directives,
    Executor,
    Indexes,
    SubmitCommand,
    SubmitSpec,
    literal,
)
from broker.jobs.model import Layout, Numbering, Paths, Share
from broker.messages import index_ranges
from broker.messages.job import Job


class JobLocation(Struct, frozen=True, kw_only=True):
    """Where on a cluster one job is to live."""

    job_id: str
    tag: str
    folder: str  # This is the job's folder in the spool.
    default_workdir: str
    absolute: Callable[[str], str]  # This resolves a path against the login's home.
    has_bash: bool = True
    variables: Mapping[str, str] = {}  # This is the login's environment.
    cache: str = "/tmp"  # The site's folder for pulled images and shared inputs.

    @property
    def images(self) -> str:
        return f"{self.cache}/images"


class LaunchPlan(Struct, kw_only=True):
    spec: SubmitSpec
    submission: SubmitCommand
    job_id: str
    paths: Paths
    stdin: str
    private_workdir: str | None = None  # The default working directory, if the job works in or below it.
    site_env: Mapping[str, str] = {}  # These variables yield to the directives' and the request's.
    prologues: Sequence[str] = ()
    modules: Sequence[str] = ()  # These are the cluster's own names.
    container: containers.ContainerCommand | None = None
    attempt: int = 1
    all_indexes: Sequence[int] = ()  # Those of the whole array, although only some may be in this plan.
    max_running: int | None = None  # Likewise, the throttle of the whole array.
    variables: Mapping[str, str] = {}  # See `Executor.array_variables`.
    pool_share: Share | None = None  # This is set if the job goes to a pool, and not to the scheduler.

    @property
    def appends(self) -> bool:
        """Whether the job adds to its log files, and so keeps what they already hold."""
        return self.spec.directives.append or self.submission.append

    @property
    def layout(self) -> Layout:
        numbering = self.submission.numbering if self.spec.array else None
        return Layout(self.paths, self.spec.hold, numbering, self.all_indexes)


def plan(
    executor: Executor,
    job: Job,
    location: JobLocation,
    hold: bool | None = None,
    only: Sequence[int] = (),
    *,
    share: int | None = None,
    renumbered: bool = False,
) -> LaunchPlan:
    """Plan a job, or `only` these tasks of an array. Raises a Refusal for what this scheduler cannot take.

    `share` is how many of these tasks may run at once, in place of the array's `max_running`. With
    `renumbered`, the scheduler counts the tasks from 0.
    """
    directives = executor.directives(job.script)
    # The job is checked against its pool before the login's variables and the cluster's defaults are applied.
    # Otherwise the pool would refuse those as if the job had asked for them.
    pool_share = pooling.share_of(executor, job, directives, job.pool) if job.pool else None
    executor.apply_login(directives, location.variables)
    job = _with_defaults(executor, job, directives)
    array = Indexes(job.array.values(), job.array.max_running) if job.array else directives.array
    all_indexes = array.values if array else ()
    max_running = array.max_running if array else None
    if array and (only or renumbered):
        array = Indexes(index_ranges.compact(only or all_indexes), share or max_running, piece=True)
    name = job.name or directives.name or location.job_id
    if job.workdir or not directives.workdir:
        workdir = location.absolute(job.workdir or location.default_workdir)
    elif directives.workdir.startswith(("/", "~")):
        workdir = location.absolute(directives.workdir)
    else:
        # Relative to where `sbatch` would have been run, which here is the default directory.
        workdir = posixpath.normpath(
            posixpath.join(location.absolute(location.default_workdir), directives.workdir)
        )

    def resolve(template: str) -> str:
        if "{" in template:
            template = "".join(
                literal(text)
                + ("" if field is None else literal(name) if field == "name" else _field(field, form))
                for text, field, form, _ in Formatter().parse(template)
            )
        if template.startswith("~/"):
            return literal(location.absolute("~")) + template[1:]
        return posixpath.join(literal(workdir), template)

    stem = f"{location.job_id}.{{index}}" if array else location.job_id
    stdout, stderr = (
        path + directives.task_suffix if array and path and path != "/dev/null" else path
        for path in (directives.stdout, directives.stderr)
    )
    stdout = _requested(job.stdout, array) or stdout or f"{stem}.out"
    stderr = _requested(job.stderr, array) or (stdout if directives.join else stderr) or f"{stem}.err"
    stdin = _requested(job.stdin, array, shared=True) or directives.stdin or "/dev/null"
    held = next((choice for choice in (hold, job.hold) if choice is not None), directives.hold)
    spec = SubmitSpec(
        job=job,
        directives=directives,
        tag=location.tag,
        name=name,
        workdir=workdir,
        log_dir=location.folder,
        hold=held,
        array=array,
        has_bash=location.has_bash,
    )
    paths = Paths(workdir, resolve(stdout), resolve(stderr))
    default = location.absolute(location.default_workdir)
    cluster, modules, container = executor.cluster, job.modules, None
    if job.container:
        modules = [*containers.runtime_for(cluster, job.container).modules, *modules]
        container = containers.run_command(
            cluster, job.container, workdir, location.folder, location.images, location.absolute("~")
        )
    if pool_share:
        submission = SubmitCommand(argv=[], append=directives.login_appends)
    else:
        submission = _counting(executor, spec, array) if array and renumbered else executor.submission(spec)
    own_variables = array and (pool_share or _differs(array, submission))
    return LaunchPlan(
        spec=spec,
        submission=submission,
        job_id=location.job_id,
        paths=paths,
        stdin=resolve(stdin),
        private_workdir=default if f"{workdir}/".startswith(f"{default}/") else None,
        all_indexes=all_indexes,
        site_env=cluster.defaults.env,
        prologues=cluster.prologues,
        modules=cluster.module_names(modules),
        container=container,
        max_running=max_running or submission.max_running,
        variables=executor.array_variables(all_indexes) if own_variables else {},
        pool_share=pool_share,
    )


def _counting(executor: Executor, spec: SubmitSpec, array: Indexes) -> SubmitCommand:
    submission = executor.submission(replace(spec, array=replace(array, values=range(len(array.values)))))
    first = submission.numbering.native(0)
    if first is None:
        return replace(submission, numbering=Numbering(array.values[0], plain=True))
    return replace(submission, numbering=Numbering.counting(array.values, first))


def _differs(array: Indexes, submission: SubmitCommand) -> bool:
    return array.piece or submission.numbering != Numbering()


def _with_defaults(executor: Executor, job: Job, directives: Directives) -> Job:
    defaults = executor.cluster.defaults
    offered = {field: value for field in ("account", "queue", "qos") if (value := getattr(defaults, field))}
    if not offered:
        return job
    chosen = executor.chosen_fields(job, directives)
    return replace(job, **{field: value for field, value in offered.items() if field not in chosen})


_TRIAL_LOCATION = JobLocation(
    job_id="job",
    tag="t-".ljust(TAG_LENGTH, "0"),
    folder="/tmp",
    default_workdir="/",
    absolute=lambda path: path if path.startswith("/") else f"/{path}",
)


def trial(executor: Executor, job: Job) -> LaunchPlan:
    """Plan a job with dummy paths, to learn whether and how the scheduler could take it."""
    return plan(executor, job, _TRIAL_LOCATION)


def validate(executor: Executor, job: Job) -> Sequence[int] | None:
    """Raise a Refusal if the scheduler could not take the job. Returns the indexes, if it is an array."""
    array = trial(executor, job).spec.array
    return array.values if array else None


def _field(name: str, format_spec: str | None) -> str:
    return f"{{{name}:{format_spec}}}" if format_spec else f"{{{name}}}"


def _requested(path: str | None, array: Indexes | None, shared: bool = False) -> str | None:
    """Turn a request's path into a template. Only `{index}` is a field, and only in an array.

    A path without it gets `.{index}` added, so that no two tasks write one file, unless it may be `shared`.
    """
    if path is None or array is None or path == "/dev/null":
        return path and literal(path)
    if "{index}" in path:
        return "{index}".join(map(literal, path.split("{index}")))
    return literal(path) + ("" if shared else ".{index}")
