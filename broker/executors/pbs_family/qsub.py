"""The part of qsub's command line that is the same on both, and what its answer means."""

import re
from collections.abc import Collection, Mapping

from msgspec import Struct
from msgspec.structs import replace

from broker.executors.interface import (
    Accepted,
    CommandResult,
    Deferred,
    Rejected,
    SubmitCommand,
    SubmitResult,
    SubmitSpec,
    Unclear,
    is_plain,
)
from broker.executors.pbs_family import directives
from broker.messages.states import Code, Refusal

_ID = re.compile(r"^\d+(?:\[\])?(?:\.[\w.:-]+)?$", re.MULTILINE | re.ASCII)
_UNSAFE_IN_NAME = re.compile(r"[^A-Za-z0-9_.+-]|^[.+-]")
_AWAY = re.compile(r"(?:cannot|couldn't|could not) connect to (?:server|cluster|trqauthd)", re.IGNORECASE)
_USAGE = re.compile(r"\s*^usage: .*", re.MULTILINE | re.DOTALL)
_QUOTABLE = re.compile(r"""[^"'\\\x00-\x1f]+""")
_NOT_INSTALLED = (126, 127)


class Command(Struct):
    """A command line in the making. Setting an entry overrides the directive for it."""

    flags: dict[str, str | None]
    attributes: dict[str, str]  # -W

    def argv(self, resources: Mapping[str, str]) -> list[str]:
        argv = ["qsub"]
        for flag, value in self.flags.items():
            argv += [flag] if value is None else [flag, value]
        for name, value in self.attributes.items():
            argv += ["-W", f"{name}={value}"]
        return argv + resource_flags(resources)


def resource_flags(resources: Mapping[str, str]) -> list[str]:
    items = (f"{name}={value}" if value else name for name, value in resources.items())
    return [word for item in items for word in ("-l", item)]


def job_name(spec: SubmitSpec) -> str:
    return _UNSAFE_IN_NAME.sub("_", spec.name)[:200] or "_"


def command(spec: SubmitSpec, mail_letters: Mapping[str, str], log_suffix: str = "") -> Command:
    job, options = spec.job, spec.directives.options
    flags = {flag: next(iter(value), None) for flag, *value in options if flag not in ("-l", "-W", "-v")}
    attributes = directives.listed(spec.directives, "-W")
    if names := [option[1] for option in options if option[0] == "-v"]:
        flags["-v"] = ",".join(names)
    # The tag is the name of the scheduler's own output file. Unlike a variable, that is not handed down to
    # the jobs that a script submits with `qsub -V`, which would then look like duplicates.
    out, err = (f"{spec.log_dir}/{spec.tag}{kind}.log{log_suffix}" for kind in ("", ".err"))
    # `-j n` keeps the scheduler's two logs apart. Its error log is copied to the job's standard error, which
    # should not get a profile's greeting.
    flags |= {"-N": job_name(spec), "-j": "n", "-o": out, "-e": err}
    if spec.hold:
        flags["-h"] = None
    if job.queue:
        flags["-q"] = queue_name(job.queue, "job.queue")
    elif queue := flags.get("-q"):
        queue_name(queue, "job.script: `#PBS -q`")
    if job.account:
        flags["-A"] = job.account
    if job.priority is not None:
        flags["-p"] = str(job.priority)
    if job.requeue is not None:
        flags["-r"] = "y" if job.requeue else "n"
    if job.mail:
        flags |= {"-M": job.mail.to, "-m": "".join(mail_letters[on] for on in dict.fromkeys(job.mail.on))}
    if job.start_at:
        # -a is read in the login's time zone; the attribute behind it takes seconds since the epoch.
        flags.pop("-a", None)
        attributes["Execution_Time"] = str(int(job.start_at.timestamp()))
    return Command(flags, attributes)


def for_wrappers(submission: SubmitCommand) -> SubmitCommand:
    """Quotes and backslashes stay on the command line, since the two qsubs read them differently."""
    argv, header = submission.argv[:1], []
    for word in submission.argv[1:]:
        if argv[-1] in ("-A", "-M", "-l") and not is_plain(word) and _QUOTABLE.fullmatch(word):
            header.append(f'#PBS {argv.pop()} "{word}"')
        else:
            argv.append(word)
    return replace(submission, argv=argv, header=header)


def queue_name(name: str, field: str) -> str:
    if "@" in name:
        raise Refusal(Code.UNSUPPORTED, f"{field}: name a queue of the cluster's own server, without `@`")
    if not re.fullmatch(r"\w[\w.#+-]*", name, re.ASCII):
        raise Refusal(Code.INVALID, f"{field}: {name[:80]!r} is not the name of one queue")
    return name


def away(text: str) -> bool:
    """Whether a command failed before it reached the server."""
    return bool(_AWAY.search(text))


def words(output: CommandResult) -> str:
    return CommandResult(output.status, output.stdout, _USAGE.sub("", output.stderr)).words


def submit_result(
    output: CommandResult, never: Collection[int], later: Collection[int], refusal: str
) -> SubmitResult:
    """Work out what qsub's output means.

    `never` has the exit codes of a permanent refusal, and `later` those of a temporary one. `refusal` matches
    what qsub says when it refuses a job without asking the server.
    """
    ids = _ID.findall(output.stdout)
    # A site's submit filter may print numbers too. An id with a server's name is preferred to a bare number.
    ids = [found for found in ids if not found.isdigit()] or ids
    message = words(output)
    if output.status == 0 and len(ids) == 1:
        return Accepted(ids[0])
    if output.status == 0 or ids:
        return Unclear(message)
    if away(output.stderr) or output.status in _NOT_INSTALLED:
        return Deferred(message, down=True)
    if output.status in later:
        return Deferred(message)
    if output.status in never or (output.status <= 4 and re.search(refusal, output.stderr, re.MULTILINE)):
        return Rejected(message)
    return Unclear(message)
