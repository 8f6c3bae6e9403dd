"""How sbatch splits `#SBATCH` lines into options, so that the broker reads them as Slurm would."""

import re
from collections.abc import Iterable, Iterator

from broker.messages.states import Code, Refusal

# The long options of sbatch 22.05 to 26.05. Abbreviations are resolved against all of them.
_WITH_VALUE = """
    account acctg-freq array autocomplete batch bb bbf begin chdir cluster cluster-constraint clusters comment
    constraint container container-id container-type context core-spec cores-per-socket cpu-freq cpus-per-gpu
    cpus-per-task deadline delay-boot dependency distribution error exclude export export-file extra
    extra-node-info gid gpu-bind gpu-freq gpus gpus-per-node gpus-per-socket gpus-per-task gres gres-flags
    hint input job-name kill-on-invalid-dep licenses mail-type mail-user mcs-label mem mem-bind mem-per-cpu
    mem-per-gpu mem-update mincpus network nodefile nodelist nodes ntasks ntasks-per-core ntasks-per-gpu
    ntasks-per-node ntasks-per-socket ntasks-per-tres open-mode output partition power prefer priority profile
    qos reservation resources runtime segment signal sockets-per-node switches tasks-per-node thread-spec
    threads-per-core time time-min tmp tres-bind tres-per-task uid wait-all-nodes wckey wrap
"""
_VALUE_OPTIONAL = "exclusive get-user-env nice no-kill oom-kill-step propagate requeue resv-ports"
_WITHOUT_VALUE = """
    consolidate-segments contiguous external help hold ignore-pbs no-requeue overcommit oversubscribe parsable
    quiet reboot spread-job spread-segments stepmgr test-only usage use-min-nodes verbose version wait
"""
_NEEDS_VALUE = frozenset(_WITH_VALUE.split())
_TAKES_NONE = frozenset(_WITHOUT_VALUE.split())
_KNOWN = _NEEDS_VALUE | _TAKES_NONE | frozenset(_VALUE_OPTIONAL.split())
_ALIASES = {"cluster": "clusters", "tasks-per-node": "ntasks-per-node"}
_SHORT = {
    "A": "account", "a": "array", "B": "extra-node-info", "b": "begin", "C": "constraint",
    "c": "cpus-per-task", "D": "chdir", "d": "dependency", "e": "error", "F": "nodefile", "G": "gpus",
    "H": "hold", "h": "help", "i": "input", "J": "job-name", "k": "no-kill", "L": "licenses",
    "M": "clusters", "m": "distribution", "N": "nodes", "n": "ntasks", "O": "overcommit", "o": "output",
    "p": "partition", "Q": "quiet", "q": "qos", "S": "core-spec", "s": "oversubscribe", "t": "time",
    "V": "version", "v": "verbose", "W": "wait", "w": "nodelist", "x": "exclude",
}  # fmt: skip

# Unlike in sh, a backslash escapes inside either kind of quotes, and `#` starts a comment inside a word too.
_WORD = re.compile(
    r"""\s*+((?>(?:[^\s\\"'#]++|\\.?|"(?>(?:[^"\\]++|\\.)*)"|'(?>(?:[^'\\]++|\\.)*)')*))""", re.ASCII
)
_QUOTED = re.compile(r"""\\(.?)|"((?>(?:[^"\\]++|\\.)*))"|'((?>(?:[^'\\]++|\\.)*))'""")
_ESCAPED = re.compile(r"\\(.)")
_PLAIN = re.compile(r"[\w.,:=@%+/\[\]-]+", re.ASCII)


def words(line: str) -> Iterator[str]:
    position = 0
    while (match := _WORD.match(line, position)) and match[1]:
        position = match.end()
        yield _QUOTED.sub(lambda part: part[1] or _ESCAPED.sub(r"\1", part[2] or part[3] or ""), match[1])
    if line[position:].lstrip().startswith(("'", '"')):
        raise invalid(line.strip(), "has an unmatched quote")


def quote(word: str) -> str:
    """The inverse of `words`, for one word without a newline."""
    return word if _PLAIN.fullmatch(word) else '"' + word.replace("\\", "\\\\").replace('"', '\\"') + '"'


def normalise(given: Iterable[str]) -> Iterator[list[str]]:
    """Each option as `["--long-name=value"]`, or as written if it is unknown: site plugins add their own."""
    rest = list(given)[::-1]
    while rest:
        word = rest.pop()
        if word.startswith("--") and word[2:3] not in ("", "="):
            written, equals, value = word[2:].partition("=")
            if name := _resolve(written):
                yield [_option(name, value if equals else None, rest)]
            elif not equals and rest and not rest[-1].startswith("-"):
                yield [word, rest.pop()]
            else:
                yield [word]
        elif word.startswith("-") and word[1:2] not in ("", "-"):
            yield from _letters(word, rest)
        else:
            raise invalid(word, "is not an option; quote a value that has spaces")


def _letters(word: str, rest: list[str]) -> Iterator[list[str]]:
    for end, letter in enumerate(word[1:], start=2):
        if letter not in _SHORT:
            raise invalid(f"-{letter}", "is not an option of sbatch")
        name = _SHORT[letter]
        if name not in _TAKES_NONE:
            yield [_option(name, word[end:] or None, rest)]
            return
        yield [f"--{name}"]


def _resolve(written: str) -> str | None:
    matches = [written] if written in _KNOWN else [name for name in _KNOWN if name.startswith(written)]
    names = sorted({_ALIASES.get(name, name) for name in matches})
    if len(names) > 1:
        raise invalid(f"--{written}", f"is ambiguous: it could be --{', --'.join(names)}")
    return names[0] if names else None


def _option(name: str, value: str | None, rest: list[str]) -> str:
    if value is None and name in _NEEDS_VALUE:
        if not rest:
            raise invalid(f"--{name}", "needs a value")
        value = rest.pop()
    if value is not None and name in _TAKES_NONE:
        raise invalid(f"--{name}", "takes no value")
    return f"--{name}" if value is None else f"--{name}={value}"


def split(option: list[str]) -> tuple[str, str]:
    """The name and value of a normalised option."""
    name, _, value = option[0].removeprefix("--").partition("=")
    return name, value


def variable(name: str) -> str:
    """The environment variable that overrides a directive with this option."""
    return f"SBATCH_{name.upper().replace('-', '_')}"


def invalid(directive: str, complaint: str) -> Refusal:
    return Refusal(Code.INVALID, f"job.script: `#SBATCH {directive[:80]}` {complaint}")
