"""The qsub command, and what its answer means."""

import re
from collections.abc import Sequence
from decimal import Decimal

from msgspec.structs import replace

from broker.executors.interface import (
    Accepted,
    CommandResult,
    Deferred,
    Indexes,
    Numbering,
    Rejected,
    SubmitCommand,
    SubmitResult,
    SubmitSpec,
    Unclear,
    is_plain,
)
from broker.executors.sge import resources, start, values
from broker.executors.sge.settings import GridEngineNames
from broker.messages import index_ranges
from broker.messages.job import Job
from broker.messages.sge import SgeOptions
from broker.messages.states import Code, Refusal

_LOG = "sge.log"
_FITS_DIRECTIVE = re.compile(r"""[^"'#\x00-\x1f]+""")
_UNSAFE_IN_NAME = re.compile(r"[^A-Za-z0-9_.+=-]")
_OBJECT_NAME = re.compile(r"[!-~]+")
_QUEUES = re.compile(r"(?!-)[!-~]+")
_MAIL = {"begin": "b", "end": "e", "fail": "a"}

_ID = re.compile(r"(\d+)(?:\.\d+-\d+:\d+)?|Your job(?:-array)? (\d+)[. ].* has been submitted", re.ASCII)
_NEVER_SENT = re.compile(
    r"got select error \((?:Connection refused|No route to host|Network is unreachable)\)"
    r"|Unable to initialize environment|cell directory .* doesn't exist|qsub: (?:command )?not found"
)
_MAYBE_SENT = re.compile(r"commlib error|unable to (?:send|contact)|failed receiving gdi|answer list", re.I)
_LATER = re.compile(r"jobs are allowed per|try again|request limit|submission is (?:disabled|closed)", re.I)
_REFUSAL = re.compile(
    r"rejected|denied|unknown (?:queue|resource)|does not exist|is not an? .* value|objectname"
    r"|no suitable queues|is invalid|invalid .* (?:value|request)|not a valid|can't resolve hostname"
    r"|no[nt] requestable|soft requests? .*not|not supported|not allowed|^qsub: ",
    re.IGNORECASE | re.MULTILINE,
)
_DRY_RUN = re.compile(r"^(?:verification: |job_number: +unassigned)", re.MULTILINE)
# qsub gave up on its arguments, before it spoke to qmaster.
_USAGE_ERRORS = (2, 4, 5, 7, 14)
_TRY_AGAIN = 25


def submission(spec: SubmitSpec, names: GridEngineNames) -> SubmitCommand:
    job, section = spec.job, spec.job.sge or SgeOptions()
    resources.refuse_foreign(job)
    chosen = _single_options(job, section)

    requests: dict[str, dict[str, str]] = {"-hard": {}, "-soft": {}}
    queues: dict[str, list[str]] = {"-hard": [], "-soft": []}
    scope, throttle, given = "-hard", None, None
    kept: list[list[str]] = []
    for words in spec.directives.options:
        option = words[0]
        if option in requests:
            scope = option
        elif option == "-l":
            requests[scope] |= values.requests(words[1])
        elif option == "-q":
            queues[scope].append(words[1])
        elif option == "-pe":
            given = (words[1], words[2])
        elif option == "-tc":
            throttle = int(words[1])
        elif option not in chosen:
            kept.append(words)

    layout = resources.slots(job, names, given)
    requests["-hard"] |= _spelt(section, "hard") | resources.requests(job, names, layout)
    requests["-soft"] |= _spelt(section, "soft")
    queues["-hard"] = [queue_list(job.queue)] if job.queue else queues["-hard"]
    queues["-soft"] = section.soft_queues or queues["-soft"]
    kept += map(list, chosen.items())
    if layout.environment:
        kept.append(["-pe", layout.environment, layout.count])
    for words in kept:
        # qmaster's refusal of these is unreadable, and would leave the submission unconfirmed.
        if words[0] in ("-A", "-P", "-pe", "-ckpt") and not _OBJECT_NAME.fullmatch(words[1]):
            field = "account" if words[0] == "-A" and job.account else "script"
            raise resources.unsupported(field, f"the value of {words[0]} must be ASCII, with no blanks")

    name = _UNSAFE_IN_NAME.sub("_", spec.name)[:128]
    argv = ["qsub", *(word for words in kept for word in words)]
    if job.start_at:
        argv = ["env", "TZ=UTC0", *argv]
        if ["-V"] in kept:
            argv += ["-v", "TZ=:/etc/localtime"]  # Otherwise the job would inherit UTC.
    # Each option is given explicitly, since an sge_request file may hold another default.
    shell = start.batch_shell(spec)
    argv += ["-terse", "-b", "n", "-now", "n", "-S", shell, "-N", f"{spec.tag}.{name}"]
    argv += ["-wd", spec.log_dir, "-i", "/dev/null", "-o", _LOG, "-j", "y"]
    if spec.hold:
        argv.append("-h")
    numbering = Numbering()
    if spec.array:
        flags, numbering = _array(spec.array, throttle)
        argv += flags
    for scope in ("-hard", "-soft"):
        flags = ["-l", values.request_list(requests[scope])] if requests[scope] else []
        flags += ["-q", ",".join(queues[scope])] if queues[scope] else []
        argv += [scope, *flags] if flags else []
    commands, launch = start.commands(shell), start.launch(spec, name)
    return SubmitCommand(
        argv=argv, numbering=numbering, log=_LOG, commands=commands, launch=launch, max_running=throttle
    )


def for_wrappers(submission: SubmitCommand) -> SubmitCommand:
    """Each option gets a line of its own, because qsub lets a quoted word run to the end of its line."""
    if "-clear" in submission.argv:  # It would drop the directives.
        return submission
    argv: list[str] = []
    header, scope, words = [], "-hard", iter(submission.argv)
    for word in words:
        option = argv[-1] if argv else ""
        scope = word if word in ("-hard", "-soft") else scope
        if is_plain(word) or option not in ("-ac", "-l", "-q", "-pe") or not _FITS_DIRECTIVE.fullmatch(word):
            argv.append(word)
        else:
            value = f"{word} {next(words)}" if option == "-pe" else f'"{word}"'
            header.append(f"#$ {scope} {argv.pop()} {value}")
    if header:  # An sge_request file may have chosen another prefix for directives.
        argv += ["-C", "#$"]
    return replace(submission, argv=argv, header=header)


def queue_list(text: str) -> str:
    if not _QUEUES.fullmatch(text):
        raise Refusal(
            Code.INVALID, "`job.queue`: Grid Engine's queue names are ASCII, with no blanks or leading `-`"
        )
    return text


def _single_options(job: Job, section: SgeOptions) -> dict[str, str]:
    """The request's options that take the place of a directive."""
    if job.reservation and not re.fullmatch(r"[0-9]{1,10}", job.reservation):
        raise resources.unsupported("reservation", "it takes the reservation's number, which `qrstat` shows")
    yes_or_no = {True: "y", False: "n", None: None}
    options = {
        "-A": job.account,
        "-P": section.project,
        "-ar": section.advance_reservation or job.reservation,
        "-ckpt": section.checkpoint,
        "-R": yes_or_no[section.reserve],
        "-r": yes_or_no[job.requeue],
        "-p": job.priority,
        "-a": job.start_at and f"{job.start_at:%Y%m%d%H%M.%S}",
        "-M": job.mail and job.mail.to,
        "-m": job.mail and "".join(sorted({_MAIL[event] for event in job.mail.on})),
    }
    return {option: str(value) for option, value in options.items() if value is not None}


def _spelt(section: SgeOptions, kind: str) -> dict[str, str]:
    spelt = {}
    for name, value in (section.hard if kind == "hard" else section.soft).items():
        if isinstance(value, float):
            spelt[name] = f"{Decimal(str(value)):f}"
        else:
            spelt[name] = str(value).lower() if isinstance(value, bool) else str(value)
    return spelt


def _array(array: Indexes, throttle: int | None) -> tuple[list[str], Numbering]:
    tasks = index_ranges.compact(array.values)
    if isinstance(tasks, range):
        # Grid Engine has no task 0, so a range that starts at 0 is shifted up by one. Any other range keeps
        # its numbers, so that SGE_TASK_ID equals the task's index.
        shift = 1 if tasks[0] == 0 else 0
        flags = ["-t", f"{tasks[0] + shift}-{tasks[-1] + shift}:{tasks.step}"]
        numbering = Numbering(offset=-shift)
    else:
        flags, numbering = ["-t", f"1-{len(tasks)}:1"], Numbering.counting(tasks, first=1)
    if limit := array.max_running or throttle:
        flags += ["-tc", str(limit)]
    return flags, numbering


def array_variables(indexes: Sequence[int]) -> dict[str, str]:
    """A range from 0 is shifted by one, as it is when the array goes whole."""
    tasks = index_ranges.compact(indexes)
    shift, step = (int(tasks[0] == 0), tasks.step) if isinstance(tasks, range) else (0, 1)
    return {
        "SGE_TASK_ID": f"$((hb_index + {shift}))",
        "SGE_TASK_FIRST": str(tasks[0] + shift),
        "SGE_TASK_LAST": str(tasks[-1] + shift),
        "SGE_TASK_STEPSIZE": str(step),
    }


def submit_result(output: CommandResult) -> SubmitResult:
    # Warnings come before the id, and a site's verification script may add lines of its own.
    ids = [match for line in output.stdout.splitlines() if (match := _ID.fullmatch(line.strip()))]
    if _DRY_RUN.search(output.stdout):
        return Rejected("qsub only verified the job: remove `-verify` or `-w v` from the sge_request files")
    if output.status == 0 and ids:
        return Accepted(ids[-1][1] or ids[-1][2])
    said = "\n".join(line for line in output.words.splitlines() if line.strip() not in ("", "Exiting."))
    if ids or output.status == 0:
        return Unclear(said)
    if _NEVER_SENT.search(said) or output.status == 127:
        return Deferred(said, down=True)
    if _MAYBE_SENT.search(said):
        return Unclear(said)
    if output.status == _TRY_AGAIN or (output.status == 1 and _LATER.search(said)):
        return Deferred(said)
    if output.status in _USAGE_ERRORS or (output.status < 124 and _REFUSAL.search(said)):
        return Rejected(said)
    return Unclear(said)
