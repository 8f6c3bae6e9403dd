"""The `#$` lines at the top of a script.

qsub itself reads them anywhere, even in a here-document, and fails on a comment that starts with `#$`. So it
never sees the user's script, and only the lines before the first command count.
"""

import re
from collections.abc import Iterator

from broker.executors.interface import Directives, Indexes, literal
from broker.executors.sge import values
from broker.messages import index_ranges
from broker.messages.job import MAX_TASKS
from broker.messages.script_header import header_end
from broker.messages.states import Code, Refusal

# Every option becomes an argument of qsub.
MAX_DIRECTIVE_BYTES = 64 * 1024

_DIRECTIVE = re.compile(r"^#\$[ \t]*(-[A-Za-z@].*)", re.MULTILINE)
_WORD = re.compile(r"""(?:[^\s"'#]|"[^"]*"|'[^']*')+|#.*|\S""")
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'""")
_OPTION = re.compile(r"-[A-Za-z@]")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_HOME = re.compile(r"^\$HOME(?=/|$)")
_PLACEHOLDERS = {
    "JOB_ID": "{id}",
    "JOB_NAME": "{name}",
    "TASK_ID": "{index}",
    "HOSTNAME": "{node}",
    "USER": "{user}",
}
_PLACEHOLDER = re.compile(rf"\$({'|'.join(_PLACEHOLDERS)})")

# How many words follow each option that the broker reads. The rest are left to qsub.
_ARITY = {
    **dict.fromkeys(("-clear", "-cwd", "-h", "-hard", "-soft", "-terse", "-V", "-notify"), 0),
    **dict.fromkeys(("-N", "-wd", "-o", "-e", "-i", "-j", "-t", "-tc", "-v", "-S", "-C", "-l", "-q"), 1),
    **dict.fromkeys(("-b", "-sync", "-now", "-shell", "-w", "-A", "-P", "-a", "-ar", "-ckpt"), 1),
    **dict.fromkeys(("-m", "-M", "-p", "-r", "-R", "-hold_jid", "-hold_jid_ad", "-masterq", "-js"), 1),
    "-pe": 2,
}
# These concern only how qsub itself behaves.
_IGNORED = {"-terse", "-sync", "-C", "-shell"}
_REFUSED = {
    "-verify": "it would submit nothing",
    "-help": "it would submit nothing",
    "-@": "the broker cannot see the options in that file; put them in the script",
}


def read(script: str) -> Directives:
    found = Directives()
    throttle = tasks = None
    for words in _options(script):
        option, value = words[0], words[-1]
        if option == "-clear":
            found, throttle, tasks = Directives(options=[words]), None, None
        elif option in _REFUSED:
            raise _unsupported(words, _REFUSED[option])
        elif option == "-w" and value in ("v", "p"):
            raise _unsupported(words, "it would submit nothing")
        elif option in ("-b", "-now"):
            if _yes(words):
                raise _unsupported(words, "the broker runs scripts, as batch jobs")
        elif option in ("-hold_jid", "-hold_jid_ad") and not re.fullmatch(r"[0-9,]+", value):
            # The names of the broker's jobs start with a tag, so a plain name would match none and the job
            # would not wait.
            raise _unsupported(words, "it would not find jobs by name; use `job.after`")
        elif option == "-t":
            tasks = words  # The last one wins, so only its tasks are listed.
        elif option == "-tc":
            if (throttle := values.integer(value)) is None or value != str(throttle):
                raise _invalid(words, "needs a number")
            found.options.append(words)  # It also applies to an array that the request asks for.
        elif option == "-S":
            if not re.search("[@,]", value):
                found.shell = value
            elif not script.startswith("#!"):
                raise _unsupported(words, "give one shell, for all hosts")
        elif option not in _IGNORED:
            _take(found, words)
    if tasks:
        found.array = Indexes(_tasks(tasks), throttle or None)
    return found


def _take(found: Directives, words: list[str]) -> None:
    option, value = words[0], words[-1]
    if option == "-N":
        found.name = value
    elif option == "-cwd":
        found.workdir = None  # The job's own working directory stands for the place of submission.
    elif option == "-wd":
        found.workdir = _HOME.sub("~", value)
        if "$" in found.workdir:
            raise _unsupported(words, "only a leading $HOME is expanded here; use `job.workdir`")
    elif option == "-o":
        found.stdout, found.append, found.into_directories = _path(words), True, True
    elif option == "-e":
        found.stderr, found.append, found.into_directories = _path(words), True, True
    elif option == "-i":
        found.stdin = _path(words)
    elif option == "-j":
        found.join = _yes(words)
    elif option == "-h":
        found.hold = True
    elif option == "-v":
        for name, equals, text in (item.partition("=") for item in value.split(",") if item):
            if not _VARIABLE.fullmatch(name):
                raise _invalid([option], "needs NAME or NAME=value between its commas")
            if equals:
                found.env[name] = text
            else:
                found.options.append([option, name])
    else:
        found.options.append(words)


def _options(script: str) -> Iterator[list[str]]:
    total = 0
    for line in _DIRECTIVE.finditer(script, 0, header_end(script)):
        total += len(line[1].encode())
        if total > MAX_DIRECTIVE_BYTES:
            raise Refusal(Code.INVALID, "`job.script`: its `#$` lines are over the limit of 64 KiB in all")
        words = _words(line[1])
        start = 0
        while start < len(words):
            option = words[start]
            if not _OPTION.match(option):
                raise _invalid(words[:1], "is followed by a stray word; quote values that hold blanks")
            end = start + 1 + _ARITY.get(option, 0)
            while option not in _ARITY and end < len(words) and not _OPTION.match(words[end]):
                end += 1
            if end > len(words) or not all(words[start:end] if option != "-C" else ()):
                raise _invalid([option], "lacks a value")
            yield words[start:end]
            start = end


def _words(line: str) -> list[str]:
    """As qsub splits a line: quotes group, a backslash is plain, and any other `#` starts a comment."""
    words = [word for word in _WORD.findall(line) if not word.startswith("#")]
    if '"' in words or "'" in words:
        raise _invalid(words[:1], "has an unclosed quote")
    return [_QUOTED.sub(lambda quoted: quoted[1] or quoted[2] or "", word) for word in words]


def _yes(words: list[str]) -> bool:
    answer = words[1].lower()
    if answer not in ("y", "yes", "n", "no"):
        raise _invalid(words, "needs y or n")
    return answer.startswith("y")


def _path(words: list[str]) -> str:
    path = words[1].removeprefix(":")
    if ":" in path or "," in path:
        raise _unsupported(words, "give one path, for all hosts")
    path = literal(_HOME.sub("~", path))
    return _PLACEHOLDER.sub(lambda variable: _PLACEHOLDERS[variable[1]], path)


def _tasks(words: list[str]) -> range:
    if not (ranges := index_ranges.parse(words[1])):
        raise _invalid(words, "needs a range such as 1-10:2")
    if not (tasks := index_ranges.merge(ranges, MAX_TASKS)):
        raise _invalid(words, f"asks for more than {MAX_TASKS:,} tasks")
    if not isinstance(tasks, range):
        raise _invalid(words, "needs evenly spaced tasks")
    return tasks


def _invalid(words: list[str], cause: str) -> Refusal:
    return Refusal(Code.INVALID, f"`job.script`: `#$ {' '.join(words)[:200]}` {cause}")


def _unsupported(words: list[str], cause: str) -> Refusal:
    return Refusal(Code.UNSUPPORTED, f"`job.script`: `#$ {' '.join(words)[:200]}` is not supported: {cause}")
