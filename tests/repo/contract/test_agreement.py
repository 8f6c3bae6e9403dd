"""The request schema, the broker and the structs accept the same requests, and a refusal names its field."""

import json
import random
import re
from datetime import UTC, datetime
from pathlib import Path

import jsonschema
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broker import Array, Input, Job, Resources
from broker.amqp import codec
from broker.messages.states import Refusal
from scripts.generate import json_schema

DEFINITIONS = json_schema.document(json_schema.REQUESTS)["definitions"]

# The refusals that JSON Schema has no good way to state, because they compare fields or compute a quantity.
BEYOND_SCHEMA = re.compile(
    r"is below `|at most (100,000 tasks|1P|366 days|18:12:15)|must lie between"
    r"|`items` for |for each of `items`|`items` would need|must also be in `after`"
    r"|is not base64: (Incorrect padding|.*number of data characters)"
)

VALUES = [
    *(None, True, False, [], {}, -1, 0, 1, 2, 2.0, 2.5, 7, 1024, 10**7 + 1, 2**31, 1e300),
    *("", " ", "x", "X_1", "7", "a.b", "a b", "a+b", "a,b", "a:b", "x\n", "\0", "é", "x" * 33, "x" * 1025),
    *(
        "/a",
        "a/",
        "a/b",
        "a/../b",
        "..",
        ".",
        "a..b",
        "aGk=",
        "aG k=\n",
        "aGk",
        "mem",
        "Select",
        "label:x",
        "day",
    ),
    *(
        "8G",
        "8 gib",
        "1.5g",
        "0G",
        "9999P",
        "2-00",
        "2-24",
        "1-02:30",
        "10:00",
        "1:30:00",
        "1H 30m",
        "PT5M",
        "0s",
    ),
    *("usr1", "SIGTERM", "15", "SIG", "block", "afterok:1", "soon", "2027-01-05", "2027-01-05T10:00:00"),
    *("2027-01-05T10:00:00Z", "2027-01-05t10:00:00.5+02:00"),
]


def _pattern(validator, pattern, instance, schema):
    """In JSON Schema's dialect `$` is the very end, where Python's lets a line break follow."""
    if isinstance(instance, str) and not re.search(pattern.replace("$", r"\Z"), instance):
        yield jsonschema.ValidationError(f"{instance!r} does not match")


VALIDATOR = jsonschema.validators.extend(jsonschema.Draft7Validator, {"pattern": _pattern})(
    {"definitions": DEFINITIONS}
)


class Requests:
    """Makes requests by walking the schema, so that a new field is covered as soon as it is declared."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self._fitting = {}

    def of(self, schema):
        pick = self.random
        if "$ref" in schema:
            return self.of(DEFINITIONS[schema["$ref"].rpartition("/")[2]])
        if "const" in schema:
            return schema["const"]
        if pick.random() < 0.05:
            return pick.choice(VALUES)
        if "anyOf" in schema:
            return self.of(
                pick.choices(
                    schema["anyOf"], [1 if one == {"type": "null"} else 9 for one in schema["anyOf"]]
                )[0]
            )
        if fields := schema.get("properties"):
            # Nested structs are favoured, since each has many fields of its own.
            weights = [5 if "$ref" in json.dumps(field) else 1 for field in fields.values()]
            names = [*schema.get("required", ()), *pick.choices(list(fields), weights, k=pick.randint(0, 3))]
            return {name: self.of(fields[name]) for name in dict.fromkeys(names)}
        if schema.get("type") == "array":
            return [self.of(schema.get("items", {})) for _ in range(pick.randint(1, 2))]
        if schema.get("type") == "object":
            key = str(self.of({"type": "string", **schema.get("propertyNames", {})}))
            return {key: self.of(schema.get("additionalProperties", {}))}
        if (text := json.dumps(schema)) not in self._fitting:
            fits = VALIDATOR.evolve(schema=schema).is_valid
            self._fitting[text] = schema.get("enum") or list(filter(fits, VALUES)) or VALUES
        return pick.choice(self._fitting[text])


def accepted_by_both(kind, request):
    """Return whether the request is accepted, and fail if the schema and the broker disagree."""
    by_schema = VALIDATOR.evolve(schema=DEFINITIONS[kind]).is_valid(request)
    try:
        codec.decode_request(json.dumps(request).encode())
    except Refusal as refusal:
        assert re.search(r"`\$\.\w|`\w+`", refusal.message), f"no field is named: {refusal.message}"
        assert not by_schema or BEYOND_SCHEMA.search(refusal.message), (
            f"scripts/generate/rules.py lacks this check: {refusal.message} in {request}"
        )
        return False
    assert by_schema, f"only the broker accepts {request}"
    return True


@pytest.mark.parametrize("kind", [kind.__name__ for kind in json_schema.REQUESTS.kinds])
def test_the_schema_and_the_broker_accept_the_same_requests(kind):
    requests = Requests(seed=kind)
    made = (requests.of(DEFINITIONS[kind]) for _ in range(5000 if kind == "Submit" else 400))
    outcomes = [accepted_by_both(kind, request) for request in made if isinstance(request, dict)]
    assert outcomes.count(True) > 20
    assert False in outcomes or len(DEFINITIONS[kind]["properties"]) == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"inputs": [{"path": "a/", "text": "x"}]},
        {"slurm": {"memory_per_cpu": "1G", "memory_per_gpu": "1G"}},
        {"slurm": {"distribution": "block", "plane_size": 2}},
    ],
)
def test_both_refuse_the_pairs_that_chance_rarely_makes(fields):
    assert not accepted_by_both(
        "Submit", {"type": "submit", "job_id": "a", "job": {"script": "true", **fields}}
    )


PIECES = [
    "0",
    "1",
    "25",
    "59",
    "60",
    ".",
    "-",
    ":",
    " ",
    "d",
    "H",
    "m",
    "in",
    "s",
    "P",
    "T",
    "w",
    "G",
    "iB",
    "b",
]


@settings(derandomize=True, max_examples=1000, deadline=None)
@given(st.sampled_from(["memory", "walltime"]), st.lists(st.sampled_from(PIECES), max_size=7).map("".join))
def test_the_schema_and_the_decoder_read_sizes_and_times_alike(field, text):
    job = {"script": "true", "resources": {field: text}}
    accepted_by_both("Submit", {"type": "submit", "job_id": "a", "job": job})


@pytest.mark.parametrize("content_type", [codec.JSON, codec.MSGPACK])
def test_a_whole_float_is_a_count_and_days_with_hours_are_a_time(content_type):
    job = {"script": "true", "resources": {"nodes": 2.0, "walltime": "2-00"}}
    body = codec.encode({"type": "submit", "job_id": "a", "job": job}, content_type)
    clean = Job(script="true", resources=Resources(nodes=2, walltime="48h"))
    assert codec.decode_request(body, content_type).job.digest() == clean.digest()


@pytest.mark.parametrize(
    ("struct", "fields", "named"),
    [
        (Job, {"script": "true", "env": {"N": 3}}, "env"),
        (Job, {"script": "true", "args": [1]}, "args"),
        (Job, {"script": "true", "args": [object()]}, "args"),
        (Job, {"script": None}, "script"),
        (Job, {"script": "true", "start_at": "soon"}, "start_at"),
        (Resources, {"memory": 8}, "memory"),
        (Resources, {"nodes": "1", "max_nodes": 2}, "nodes"),
        (Array, {"end": "9"}, "end"),
        (Input, {"path": 1, "text": ""}, "path"),
    ],
)
def test_a_struct_names_the_field_that_has_the_wrong_type(struct, fields, named):
    with pytest.raises(ValueError, match=f"^`{named}`: "):
        struct(**fields)


def test_a_struct_takes_what_a_mapping_would():
    job = Job(script="true", args=[Path("in.dat")], start_at="2027-01-05T10:00:00Z")
    assert (job.args, job.start_at) == (["in.dat"], datetime(2027, 1, 5, 10, tzinfo=UTC))
    assert msgspec.convert(msgspec.to_builtins(job), Job) == job
