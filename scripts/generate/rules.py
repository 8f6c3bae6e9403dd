"""The checks in the request structs' `__post_init__`, as JSON Schema states them.

`tests/repo/contract/test_agreement.py` fails when a check is missing here.
"""

from typing import Any

from broker.messages.requests import SIGNALS
from broker.messages.software import IMAGE_NAME, IMAGE_PATH, MOUNT

Schema = dict[str, Any]

TIME = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}[Tt ][0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]+)?([Zz]|[+-][0-9]{2}:?[0-9]{2})$"


def _given(*fields: str, unless: object = None) -> Schema:
    """All these fields are there, and none is null or has the value `unless`."""
    absent = [None] if unless is None else [None, unless]
    return {"required": list(fields), "properties": {field: {"not": {"enum": absent}} for field in fields}}


def _one_of(*conditions: Schema) -> Schema:
    return {"oneOf": list(conditions)}


def _not_both(first: Schema, second: Schema) -> Schema:
    return {"not": {"allOf": [first, second]}}


def _needs(condition: Schema, *consequences: Schema) -> Schema:
    return {"if": condition, "then": {"allOf": list(consequences)}}


def _fields(**schemas: Schema) -> Schema:
    return {"properties": schemas}


def _never(pattern: str) -> Schema:
    return {"not": {"type": "string", "pattern": pattern}}


def _any_case(*words: str) -> str:
    return "|".join(
        "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in word) for word in words
    )


def _site_resources(signs: str, *with_own_fields: str) -> Schema:
    names = {"pattern": "^[A-Za-z][A-Za-z0-9_-]{0,63}$", **_never(f"^({_any_case(*with_own_fields)})$")}
    return _fields(
        resources={"propertyNames": names, "additionalProperties": {"pattern": f"^[A-Za-z0-9{signs}]+$"}}
    )


_INSIDE = _never(r"^/|(^|/)\.\.(/|$)")
# The length is not checked, because a repeated group can overflow a regex engine's stack on a large file.
_BASE64 = r"^[A-Za-z0-9+/\s]*(=\s*){0,2}$"
_SIGNAL = rf"^\s*({_any_case('SIG')})?({_any_case(*SIGNALS, *map(str, SIGNALS.values()))})\s*$"
_ALL_NULL = {"additionalProperties": {"type": "null"}}

BY_STRUCT: dict[str, list[Schema]] = {
    "Job": [
        _fields(script=_never("^\ufeff?\\s*$")),
        _needs(
            _given("remove_workdir", unless=False), _given("outputs", unless=[]), {"not": _given("workdir")}
        ),
    ],
    "Array": [
        {"anyOf": [_given("end"), _given("indexes"), _given("items", unless=[])]},
        _not_both(_given("end"), _given("indexes")),
        _needs(_given("indexes"), _fields(start={"const": 0}, step={"const": 1})),
    ],
    "Input": [
        _one_of(
            _given("text"),
            _given("base64"),
            _given("store"),
            _given("from_job"),
            _given("empty_folder", unless=False),
        ),
        _needs(_given("output"), _given("from_job")),
        _needs(_given("store"), _given("key")),
        _needs(_given("key"), _given("store")),
        _needs(_one_of(_given("text"), _given("base64")), _fields(path=_never(r"(^|/)\.?$"))),
        _fields(path=_INSIDE, key=_INSIDE, output=_INSIDE, base64={"pattern": _BASE64}),
    ],
    "Output": [_fields(glob=_INSIDE, prefix=_INSIDE)],
    "Container": [
        _fields(
            image={"anyOf": [{"pattern": IMAGE_NAME}, {"pattern": IMAGE_PATH}]},
            mounts={"items": {"pattern": MOUNT}},
        )
    ],
    "SlurmOptions": [
        _not_both(_given("memory_per_cpu"), _given("memory_per_gpu")),
        _not_both(_given("distribution"), _given("plane_size")),
    ],
    "PbsChunk": [_site_resources("_.@/%-", "ncpus", "mpiprocs", "ompthreads", "mem", "ngpus")],
    "PbsOptions": [
        _site_resources("_.@/%:+=-", "select", "place", "nodes", "ncpus", "mem", "ngpus", "walltime")
    ],
    "TorqueOptions": [_site_resources("_.@/%:+=-", "select", "nodes", "mem", "walltime")],
    "TorqueNodes": [
        _not_both(_given("host"), _given("count", unless=1)),
        _fields(host=_never(r"^[0-9]+$|\+"), properties={"items": _never(r"\+")}),
    ],
    "Cancel": [
        _one_of(_given("job_id"), _given("labels", unless={})),
        _not_both(_given("labels", unless={}), {"anyOf": [_given("indexes"), _given("if_seq")]}),
    ],
    "Rerun": [
        _one_of(_given("job_id"), _given("labels", unless={})),
        _not_both(_given("labels", unless={}), _given("force", unless=False)),
    ],
    "Signal": [_fields(signal={"pattern": _SIGNAL})],
    "Update": [_fields(changes={"not": _fields(resources=_ALL_NULL) | _ALL_NULL})],
    "SumUsage": [_fields(group_by={"items": {"pattern": "^(tenant|cluster|account|day)$|^label:"}})],
    "Logs": [_not_both(_given("lines"), _given("offset", unless=0))],
    "Bulk": [_needs(_given("changes"), _fields(action={"const": "rerun"}))],
    "Resume": [_one_of(_given("cluster"), _given("tenant"))],
    "Explain": [_one_of(_given("job"), _given("job_id"))],
}
