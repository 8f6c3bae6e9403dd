"""Reads scripts and JSON Lines files into submit requests. All are validated before any is sent."""

import json
import re
import secrets
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from broker.amqp import codec
from broker.cli.arguments import local_files, values
from broker.cli.arguments.flags import Fields, merged
from broker.cli.arguments.options import UsageError
from broker.messages.job import MAX_SCRIPT_BYTES, Job
from broker.messages.requests import Submit
from broker.messages.states import Refusal

MAX_LINES_BYTES = 256 * 1024**2

_SUFFIXES = (".jsonl", ".ndjson", ".json")
# A shell's `{` is followed by a command, never by a quoted word and a colon.
_OPENS_A_REQUEST = re.compile(r'\s*(?:\[\s*)?\{\s*"\w+"\s*:')
_BLANKS = re.compile(r"\s*")


def new_id(paths: Sequence[Path]) -> str:
    return f"{_stem(paths[0]) if len(paths) == 1 else 'jobs' if paths else 'wrap'}-{secrets.token_hex(5)}"


def read(paths: Sequence[Path], fields: Fields, base_id: str) -> tuple[dict[str, Job], bool]:
    """Return the jobs by id, and whether any of them is a script, whose id is made from `base_id`."""
    jobs: dict[str, Job] = {}
    stems: Counter[str] = Counter()
    for path in paths:
        has_json_suffix = path.suffix.lower() in _SUFFIXES
        limit = MAX_LINES_BYTES if has_json_suffix or path == local_files.STDIN else MAX_SCRIPT_BYTES
        text = local_files.read_text(path, limit)
        if has_json_suffix or _OPENS_A_REQUEST.match(text):
            requests = list(_requests(path, text))
        elif not text.lstrip().startswith("#!") and path.suffix != paths[0].suffix:
            # Otherwise `submit run.sh data.txt` would run the data as a second job.
            raise UsageError(
                f"{path}: every file named is run as a job, and this one has no `#!` line; "
                "give each argument with --arg, and each file to send with --input"
            )
        else:
            stems[stem := _stem(path)] += 1
            suffix = f"-{stem}_{stems[stem]}" if stems[stem] > 1 else f"-{stem}"
            job_id = base_id if len(paths) == 1 else base_id + suffix
            requests = [(str(path), {"job_id": job_id, "job": {"script": text}})]
        if not requests:
            raise UsageError(f"{path}: there is no job in it")
        for location, request in requests:
            submit = validate(location, request, fields)
            if jobs.setdefault(submit.job_id, submit.job) != submit.job:
                raise UsageError(f"{location}: another job here already has the id {submit.job_id!r}")
    return jobs, bool(stems)


def _stem(path: Path) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", path.stem)[:40].strip("-") or "job"


def _requests(path: Path, text: str) -> Iterator[tuple[str, object]]:
    """Yield each JSON value with its location. A value may span lines, and an array yields its items."""
    start, end, line = 0, 0, 1
    while (blanks := _BLANKS.match(text, end)) and blanks.end() < len(text):
        line += text.count("\n", start, blanks.end())
        start = blanks.end()
        try:
            value, end = values.JSON.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            raise UsageError(f"{path}:{line}: this is not JSON: {error.msg} ({where})") from None
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path}:{line}: {error}") from None
        if isinstance(value, list):
            yield from ((f"{path}:{line}, item {n}", item) for n, item in enumerate(value, start=1))
        else:
            yield f"{path}:{line}", value


def validate(location: str, request: object, fields: Fields) -> Submit:
    if not isinstance(request, dict) or not isinstance(request.get("job"), dict):
        raise UsageError(
            f'{location}: a line looks like {{"job_id": "run-1", "job": {{"script": "echo hello"}}}}'
        )
    job = merged(request["job"], fields)
    if isinstance(after := job.get("after", []), list) and isinstance(inputs := fields.get("inputs"), list):
        # `--from-job` implies `--after`, unless that is given too.
        awaited = [parent.get("job_id") for parent in after if isinstance(parent, dict)]
        parents = dict.fromkeys(
            item["from_job"] for item in inputs if isinstance(item, dict) and "from_job" in item
        )
        job["after"] = [*after, *({"job_id": parent} for parent in parents if parent not in awaited)]
    try:
        body = codec.encode({"type": "submit", **request, "job": job})
        submit = codec.decode_request(body)
    except Refusal as refusal:
        raise UsageError(f"{location}: {refusal.message}") from None
    except UnicodeEncodeError:
        raise UsageError(f"{location}: the job has a value or a file name that is not UTF-8 text") from None
    if not isinstance(submit, Submit):
        raise UsageError(f"{location}: only `submit` requests belong here")
    return submit
