"""A script's leading `#SBATCH` lines: which the broker takes over, which it refuses, and which Slurm gets."""

import re
from collections.abc import Mapping

from broker.executors.interface import Directives, literal
from broker.executors.slurm import indexes
from broker.executors.slurm.sbatch import options
from broker.messages.job import MAX_TASKS
from broker.messages.script_header import header_end
from broker.messages.states import Code, Refusal

# Stands in `Directives.options` between the components of a heterogeneous job.
SEPARATOR = ["hetjob"]
MAX_DIRECTIVE_BYTES = 256 * 1024

# Burst buffer plugins read their own lines from the batch script.
_DIRECTIVE = re.compile(r"^(?:#SBATCH|#SLURM(?=[ \t]+-))(.*)|^#(?:DW|BB|BB_LUA)[ \t].*", re.MULTILINE)
_SEPARATOR = re.compile(r"\s*(?:hetjob|packjob)(?!\S)", re.IGNORECASE)
_PATTERN = re.compile(r"%(\d*+)(.?)|[{}]")

# They change only what sbatch prints or waits for. The broker itself removes a job whose dependency failed.
_WITHOUT_EFFECT = {"wait", "quiet", "verbose", "parsable", "ignore-pbs", "kill-on-invalid-dep"}
_REFUSED = {
    **dict.fromkeys(("test-only", "help", "usage", "version", "autocomplete"), "it would submit no job"),
    **dict.fromkeys(("wrap", "external"), "the script would not run"),
    **dict.fromkeys(("uid", "gid"), "a job runs as the cluster's login"),
    "clusters": "choose the cluster with `job.cluster`",
}
_PATHS = {"input": "stdin", "output": "stdout", "error": "stderr"}
_LOGIN_VARIABLES = {name: options.variable(name) for name in ("job-name", "open-mode", *_PATHS)}
_NUMBERS = {"j": "id", "J": "id", "A": "array_id", "a": "index"}
_TEXTS = {"x": "{name}", "N": "{node}", "u": "{user}", "s": "batch", "%": "%"}


def read(script: str) -> Directives:
    components: list[list[str]] = [[]]
    burst_buffer = []
    size = 0
    for line in _DIRECTIVE.finditer(script, 0, header_end(script, ascii_blanks=True)):
        size += len(line[0])
        if size > MAX_DIRECTIVE_BYTES:
            raise Refusal(Code.INVALID, "job.script: its #SBATCH lines are over the limit of 256 KiB")
        text = line[1]
        if text is None:
            burst_buffer.append([line[0]])
            continue
        if separator := _SEPARATOR.match(text):
            components.append([])
            text = text[separator.end() :]
        components[-1] += options.words(text)

    found = Directives()
    for number, component in enumerate(components):
        if number:
            found.options.append(SEPARATOR)
        for option in options.normalise(component):
            _take(found, option, leader=not number)
    # The last array wins. Counting out the others too would let a short script take minutes.
    if arrays := [option for option in found.options if options.split(option)[0] == "array"]:
        try:
            found.array = indexes.parse(options.split(arrays[-1])[1], MAX_TASKS)
        except ValueError as error:
            raise options.invalid(arrays[-1][0], f"cannot be used: {error}") from None
    found.options += burst_buffer
    found.join = found.stdout is not None and found.stderr in (None, found.stdout)
    return found


def apply_login(found: Directives, variables: Mapping[str, str]) -> None:
    """sbatch lets the environment override directives. This does the same for those that the broker reads."""
    followed = variables.get("SLURM_CLUSTERS", "")
    wanted = variables.get("SBATCH_CLUSTERS", followed)
    if wanted != followed or wanted == "all" or "," in wanted:
        name = "SBATCH_CLUSTERS" if wanted != followed else "SLURM_CLUSTERS"
        raise Refusal(
            Code.UNSUPPORTED,
            f"the login sets {name}={wanted[:80]}, so the job would go where the broker does not look; name "
            'one cluster with `setup = "unset SBATCH_CLUSTERS; export SLURM_CLUSTERS=NAME"`',
        )
    for name, variable in _LOGIN_VARIABLES.items():
        if value := variables.get(variable):
            _take(found, [f"--{name}={value}"], leader=True)
    found.login_appends = variables.get("SBATCH_OPEN_MODE", "")[:1].lower() == "a"
    if found.stdout is not None:
        found.join = found.stderr in (None, found.stdout)


def _take(found: Directives, option: list[str], *, leader: bool) -> None:
    name, value = options.split(option)
    if name in _REFUSED:
        raise Refusal(Code.UNSUPPORTED, f"job.script: `#SBATCH --{name}` cannot be used: {_REFUSED[name]}")
    if name == "export-file" and value.isdigit():
        raise Refusal(Code.UNSUPPORTED, "job.script: `#SBATCH --export-file` needs a file, not a descriptor")
    if name == "hold":
        found.hold = True
    elif name in ("job-name", "chdir", *_PATHS):
        # The script runs in the first component, so only that one's settings reach it.
        if leader and name in _PATHS:
            setattr(found, _PATHS[name], _template(name, value))
        elif leader:
            setattr(found, "name" if name == "job-name" else "workdir", value or None)
    elif name not in _WITHOUT_EFFECT:
        found.options.append(option)


def _template(option: str, path: str) -> str | None:
    """A Slurm filename pattern as a `str.format` template."""
    if path.lower() == "none":
        return "/dev/null"
    if "\\" in path:  # Any backslash turns patterns off.
        return literal(re.sub(r"\\(\\?)", r"\1", path))

    def replace(match: re.Match[str]) -> str:
        width, letter = min(int((match[1] or "0")[:3]), 10), match[2]
        if letter in _NUMBERS:
            return f"{{{_NUMBERS[letter]}:0{width}}}" if width else f"{{{_NUMBERS[letter]}}}"
        if letter in ("n", "t"):  # The script is task 0 on node 0.
            return "0".zfill(width)
        if letter in ("b", "r", "S"):
            raise Refusal(Code.UNSUPPORTED, f"job.script: `#SBATCH --{option}` cannot use %{letter}")
        return _TEXTS.get(letter) or literal(match[0])

    return _PATTERN.sub(replace, path) or None
