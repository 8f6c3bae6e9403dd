"""The sbatch command for a job: the request's flags, and the directives that they do not override."""

import re

from msgspec.structs import replace

from broker.executors.interface import Indexes, Numbering, SubmitCommand, SubmitSpec, is_plain
from broker.executors.slurm import indexes, tags
from broker.executors.slurm.sbatch import flags, options
from broker.executors.slurm.sbatch.directives import SEPARATOR
from broker.messages.job import Job
from broker.messages.states import Code, Refusal

_MAX_TEXT_BYTES = 1024  # This limits a name or a comment.
_MAX_ARRAY_BYTES = 4096  # Past this, Slurm says only that some parameter is too long.

# A flag overrides the directive of the same name. This gives, for each flag, the other directives that must
# be dropped because they would make sbatch fail, or would override the flag.
_RIVALS = {
    "mem": ("mem-per-cpu", "mem-per-gpu"),
    "mem-per-cpu": ("mem", "mem-per-gpu"),
    "mem-per-gpu": ("mem", "mem-per-cpu"),
    "exclusive": ("oversubscribe",),
    "oversubscribe": ("exclusive",),
    "requeue": ("no-requeue",),
    "no-requeue": ("requeue",),
    "cpus-per-task": ("cpus-per-gpu",),
    "ntasks-per-core": ("hint",),
    "threads-per-core": ("hint",),
    "nodelist": ("nodefile",),
}
_TASK_LAYOUT = {"nodes", "ntasks", "ntasks-per-node"}  # Any two decide the third.
_GPU_COUNTS = ("gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task")
_NEED_GPUS = ("gpu-bind", "gpu-freq", "cpus-per-gpu", "mem-per-gpu", "ntasks-per-gpu", "gres-flags")


def submission(spec: SubmitSpec) -> SubmitCommand:
    job, directives = spec.job, spec.directives.options
    scripted = dict(map(options.split, directives))
    if SEPARATOR in directives and spec.array:
        raise Refusal(Code.UNSUPPORTED, "`job.array`: a job with `#SBATCH hetjob` cannot be an array")

    chosen = flags.requested(job) | _nodes(job, scripted) | _gres(job, scripted, SEPARATOR in directives)
    if "dependency" in chosen or "dependency" in scripted:
        # If Slurm removed a job whose dependency failed, that would look like a cancel. Left in the queue,
        # the job shows the real reason.
        chosen["kill-on-invalid-dep"] = "no"
    written = None if job.array or (spec.array and spec.array.piece) else scripted.get("array")
    array, numbering = _array(spec.array, written) if spec.array else (False, Numbering())
    chosen |= {"hold": spec.hold, "array": array}
    chosen |= {"job-name": _fit(spec.name), "chdir": spec.workdir}
    if comment := _comment(spec, scripted):
        chosen["comment"] = comment
    open_mode = str(chosen.pop("open-mode", scripted.get("open-mode", "")))[:1].lower()

    log = tags.log_name(spec.tag, array=spec.array is not None)
    argv = ["sbatch", *tags.flags(spec.log_dir, log)]
    argv += [
        f"--{k}" if value is True else f"--{k}={value}" for k, value in chosen.items() if value is not False
    ]
    beaten = _beaten(job, chosen, scripted)
    header = [_line(option) for option in directives if options.split(option)[0] not in beaten]
    # sbatch's own `--open-mode` is about its log. The user's is for the wrapper and for srun.
    launch = [
        f"export SLURM_OPEN_MODE={open_mode}" if open_mode in ("a", "t") else "unset SLURM_OPEN_MODE",
        f"hb_log_id={'$SLURM_JOB_ID' if spec.array else ''}",
    ]
    return SubmitCommand(
        argv=argv, header=header, numbering=numbering, log=log, launch=launch, append=open_mode == "a"
    )


def for_wrappers(submission: SubmitCommand) -> SubmitCommand:
    """Move options that a site's wrapper could mangle from the command line into directives.

    One with a line break must stay. A variable such as SBATCH_ACCOUNT would override the directive, so it is
    unset.
    """
    first = 1 + len(tags.flags("", ""))
    moved = [word for word in submission.argv[first:] if not is_plain(word) and word.isprintable()]
    if not moved:
        return submission
    variables = (options.variable(options.split([word])[0]) for word in moved)
    argv = ["env", *(f"-u{name}" for name in variables), *(w for w in submission.argv if w not in moved)]
    header = [*(_line([word]) for word in moved), *submission.header]
    return replace(submission, argv=argv, header=header)


def _beaten(job: Job, chosen: flags.Flags, scripted: dict[str, str]) -> set[str]:
    beaten = {"comment", "open-mode", *chosen}
    for name in chosen:
        beaten.update(_RIVALS.get(name, ()))
    if len(_TASK_LAYOUT & beaten) == 2 and not job.resources.max_nodes:
        beaten |= _TASK_LAYOUT
    # With fewer tasks than nodes, sbatch lowers the nodes.
    if _leading_number(scripted.get("ntasks")) < (job.resources.nodes or 0):
        beaten.add("ntasks")
    if job.resources.gpus == 0:
        beaten.update(_NEED_GPUS)
    return beaten


def _nodes(job: Job, scripted: dict[str, str]) -> flags.Flags:
    least, most = job.resources.nodes, job.resources.max_nodes
    if most:
        return {"nodes": f"{least or min(_leading_number(scripted.get('nodes')), most)}-{most}"}
    return {"nodes": least} if least else {}


def _leading_number(text: str | None) -> int:
    match = re.match(r"[0-9]{1,9}", text or "")
    return int(match[0]) if match else 1


def _gres(job: Job, scripted: dict[str, str], heterogeneous: bool) -> flags.Flags:
    """GPUs go in `--gres`, which every select plugin knows. The script's other resources stay."""
    own, gpus = job.slurm or flags.NO_OPTIONS, job.resources.gpus
    if gpus is None and not own.gres:
        return {}
    if heterogeneous and "gres" in scripted:
        field = "slurm.gres" if own.gres else "resources.gpus"
        raise Refusal(
            Code.UNSUPPORTED, f"`job.{field}` cannot be merged with `--gres` under `#SBATCH hetjob`"
        )
    theirs = [re.sub(r"^gres[:/]", "", item) for item in scripted.get("gres", "").split(",")]
    ours = dict(own.gres)
    if gpus is not None:
        kind = own.gpu_type or _gpu_type(theirs, scripted)
        ours[f"gpu:{kind}" if kind else "gpu"] = gpus
    replaced = {name.partition(":")[0] for name in ours}
    items = [item for item in theirs if item.partition(":")[0].lower() not in {"", "none", *replaced}]
    items += [f"{name}:{count}" for name, count in ours.items() if count]
    return {"gres": ",".join(items) or False} | dict.fromkeys(_GPU_COUNTS if "gpu" in replaced else (), False)


def _gpu_type(gres: list[str], scripted: dict[str, str]) -> str | None:
    """The one type of GPU that the script names: the request changes only how many."""
    asked = [item.removeprefix("gpu:") for item in gres if item.startswith("gpu:")]
    asked += [item for name in _GPU_COUNTS if name in scripted for item in scripted[name].split(",")]
    kinds = {item.partition(":")[0] for item in asked if item and not item.isdigit()}
    return kinds.pop() if len(kinds) == 1 else None


def _array(array: Indexes, written: str | None) -> tuple[str, Numbering]:
    """Return the value of `--array`, and how Slurm will number the tasks.

    `written` is the value in the script's directive. It is used if it is shorter than our own spelling, as it
    can be when ranges interleave, such as `0-900:3,1-900:3`.
    """
    text = indexes.spell(array.values)
    if written:
        text = min(text, re.sub(r"[][\s]", "", written).partition("%")[0], key=len)
    throttle = f"%{array.max_running}" if array.max_running else ""
    text += throttle
    if len(text) > _MAX_ARRAY_BYTES:
        return f"0-{len(array.values) - 1}{throttle}", Numbering.counting(array.values)
    return text, Numbering()


def _comment(spec: SubmitSpec, scripted: dict[str, str]) -> str | None:
    own = spec.job.slurm.comment if spec.job.slurm else None
    comment = scripted.get("comment") if own is None else own
    if comment and len(comment.encode()) > _MAX_TEXT_BYTES:
        field = "job.script: `#SBATCH --comment`" if own is None else "`job.slurm.comment`"
        raise Refusal(Code.UNSUPPORTED, f"{field} is over Slurm's limit of {_MAX_TEXT_BYTES} bytes")
    return comment


def _fit(name: str) -> str:
    return name.encode()[:_MAX_TEXT_BYTES].decode(errors="ignore")


def _line(option: list[str]) -> str:
    return option[0] if option[0].startswith("#") else " ".join(["#SBATCH", *map(options.quote, option)])
