"""Reading a script's `#PBS` lines as qsub does."""

import getopt
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

from msgspec import Struct

from broker.executors.interface import Directives, literal
from broker.messages.script_header import header_end
from broker.messages.states import Code, Refusal

# They end up on a command line, where one argument holds 128 KiB.
MAX_DIRECTIVE_BYTES = 100 * 1024

_DIRECTIVE = re.compile(r"^[^\S\n]*+#PBS(?=[\s-])((?>(?:[^\\\n]++|\\[\s\S]?)*))", re.MULTILINE)
_WORD = re.compile(r"""(?>(?:[^\s'"\\]++|\\.|'[^']*+'|"[^"]*+")+)|\S""")
_QUOTING = re.compile(r"""\\(.)|'([^']*)'|"([^"]*)\"""")
_ITEM = re.compile(r"""(?>(?:[^,'"\\]++|\\.|'[^']*+'|"[^"]*+"|['"\\])+)""")
# A value of -W may hold commas itself, as in `depend=afterok:1,afterany:2`.
_NEXT_ATTRIBUTE = re.compile(r",(?=\s*+\w++\s*+=)")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_HOST = re.compile(r"^[\w.-]+:")

_NO_TERMINAL = "a brokered job has no terminal"
_OTHER_USER = "the job must run as the cluster's login"
_REFUSED = {
    "-I": _NO_TERMINAL,
    "-X": _NO_TERMINAL,
    "-u": _OTHER_USER,
    "-C": "only lines that start with #PBS are read",
}
_REFUSED_ATTRIBUTES = {
    "interactive": _NO_TERMINAL,
    "user_list": _OTHER_USER,
    "output_path": "use -o",
    "error_path": "use -e",
    "join_path": "use -j",
    "keep_files": "use -k",
    "job_name": "use -N",
    "hold_types": "use -h",
    "variable_list": "use -v",
    "job_array_request": "use -t",
    "array_indices_submitted": "use -J",
}


class Grammar(Struct, frozen=True, kw_only=True):
    """The options of one qsub."""

    letters: str  # These are in the form that getopt takes.
    refused: Mapping[str, str]  # This gives the reason for each option that is refused.
    ignored: tuple[str, ...]  # They change only how qsub itself behaves.


def refuse(directive: str, reason: str, code: Code = Code.UNSUPPORTED) -> Refusal:
    return Refusal(code, f"job.script: `#PBS {directive[:200]}`: {reason}")


def read(script: str, grammar: Grammar) -> Directives:
    """Paths come back as written, for `template`; arrays and other options of one qsub stay in `options`."""
    found = Directives()
    join = "n"
    for flag, value in _options(script, grammar.letters):
        if reason := _REFUSED.get(flag) or grammar.refused.get(flag):
            raise refuse(flag, reason)
        match flag:
            # -z would hide the id. -k is about output that the wrapper now writes as it comes.
            case _ if flag in ("-z", "-k", *grammar.ignored):
                pass
            case "-N":
                found.name = value
            case "-o":
                found.stdout = value
            case "-e":
                found.stderr = value
            case "-j":
                join = value
            case "-h":
                found.hold = True
            case "-v":
                _variables(value, found)
            case "-l":
                found.options += ([flag, item.strip()] for item in _ITEM.findall(value) if item.strip())
            case "-W":
                found.options += ([flag, item] for item in _attributes(value))
            case _:
                _check(flag, value, script)
                found.options.append([flag, value] if f"{flag[1]}:" in grammar.letters else [flag])
    if join not in ("oe", "eo", "n"):
        raise refuse(f"-j {join}", "must be oe, eo or n", Code.INVALID)
    if join != "n":
        found.join, found.stdout, found.stderr = True, found.stdout if join == "oe" else found.stderr, None
    return found


def take(found: Directives, flag: str) -> str | None:
    """Remove an option, and return its last value."""
    values = [option[1] for option in found.options if option[0] == flag]
    found.options = [option for option in found.options if option[0] != flag]
    return values[-1] if values else None


def listed(found: Directives, flag: str) -> dict[str, str]:
    """The items of -l or -W by name. Names are not case-sensitive in -l, and the last value wins."""
    items = (option[1].partition("=") for option in found.options if option[0] == flag)
    return {(name.lower() if flag == "-l" else name).strip(): value.strip() for name, _, value in items}


def template(path: str, usual_name: str, fields: Mapping[str, str]) -> str:
    """An -o or -e path as a template. `fields` maps what the scheduler would expand to its replacement.

    `usual_name` is that of the file which the scheduler makes when it is given a directory.
    """
    path = literal(_HOST.sub("", path))
    for text, field in fields.items():
        path = path.replace(text, field)
    if path in ("", ".", "..") or path.endswith(("/", "/.", "/..")):
        return str(PurePosixPath(path, usual_name))
    return path


def _options(script: str, letters: str) -> Iterator[tuple[str, str]]:
    size, position, end = 0, 0, -1
    while directive := _DIRECTIVE.search(script, position):
        # Only directives before the first command count. That command is looked for at the start, and again
        # if the line that was taken for it has turned out to continue a directive after a backslash.
        if end < position:
            end = header_end(script, position, comments=":")
        if end < directive.start():
            return
        position = directive.end()
        size += len(directive[0].encode())
        if size > MAX_DIRECTIVE_BYTES:
            raise Refusal(Code.INVALID, "job.script: the #PBS lines are over the limit of 100 KiB")
        line = directive[1].replace("\\\n", "").strip()
        try:
            options, rest = getopt.gnu_getopt(list(_words(line)), letters)
        except getopt.GetoptError as error:
            raise refuse(line, error.msg[:200], Code.INVALID) from None
        if rest:
            raise refuse(line, f"{rest[0][:80]!r} belongs to no option", Code.INVALID)
        yield from options


def _words(line: str) -> Iterator[str]:
    for count, word in enumerate(_WORD.findall(line)):
        if word.startswith("#"):
            return
        if word in ("'", '"', "\\"):
            raise refuse(line, f"unmatched {word}", Code.INVALID)
        if count == 128:
            raise refuse(line, "qsub reads at most 128 words on a line", Code.INVALID)
        yield _unquoted(word)


def _unquoted(text: str) -> str:
    return _QUOTING.sub(lambda match: match[1] or match[2] or match[3] or "", text)


def _variables(text: str, found: Directives) -> None:
    """qsub mangles values and shows them to other users, so it gets only names that have no value."""
    for item in _ITEM.findall(text):
        name, has_value, value = item.strip().partition("=")
        if not _VARIABLE.fullmatch(name):
            # The message does not quote the item, which may be the rest of a secret.
            raise refuse("-v", "each item must be NAME or NAME=value; quote a value's commas", Code.INVALID)
        if has_value:
            found.env[name] = _unquoted(value)
        else:
            found.options.append(["-v", name])


def _attributes(text: str) -> Iterator[str]:
    for item in _NEXT_ATTRIBUTE.split(text):
        name, has_value, value = (part.strip().lower() for part in item.partition("="))
        if not has_value:
            raise refuse(f"-W {text}", "must be name=value", Code.INVALID)
        if name in _REFUSED_ATTRIBUTES:
            raise refuse(f"-W {name}", _REFUSED_ATTRIBUTES[name])
        if (name, value) == ("sandbox", "private"):
            raise refuse(f"-W {item}", "the script starts in `job.workdir`")
        if name != "block":  # With `block`, qsub would wait for the job's end.
            yield item.strip()


def _check(flag: str, value: str, script: str) -> None:
    if flag == "-S" and not script.startswith("#!") and not re.search(r"\b(ba)?sh(@|$)", value):
        raise refuse(f"-S {value}", "a script with no shebang runs under bash; give it one")
