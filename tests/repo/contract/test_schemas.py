"""schemas/ is what the structs say, and is all that a producer in another language needs."""

import json
import re
import subprocess
from pathlib import Path

import jsonschema
import msgspec
import pytest
import yaml

from broker.amqp import codec
from broker.amqp.topology import LANES
from broker.messages.events import Event
from broker.messages.replies import Reply
from broker.messages.states import Refusal
from scripts import generate

SCHEMAS = generate.FOLDER
FAMILIES = ("request", "reply", "event")
PARSER = Path(__file__).with_name("parse.js")


def schema(family):
    return json.loads((SCHEMAS / f"{family}.schema.json").read_text())


def examples(family):
    return {path.stem: path.read_bytes() for path in (SCHEMAS / "examples" / family).iterdir()}


def tags(family):
    document = schema(family)
    names = [choice["$ref"].rpartition("/")[2] for choice in document["oneOf"]]
    return {document["definitions"][name]["properties"]["type"]["const"] for name in names}


def objects(value):
    """Every JSON object in a document, however deep."""
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from objects(item)


def parse_asyncapi(path):
    return json.loads(subprocess.run(["node", PARSER, path], capture_output=True, check=True).stdout)


def test_the_files_have_not_drifted_from_the_structs():
    found = {str(p.relative_to(SCHEMAS)): p.read_text("utf-8") for p in SCHEMAS.rglob("*") if p.is_file()}
    made = generate.files()
    stale = sorted(name for name in found | made if found.get(name) != made.get(name))
    assert not stale, "run ./scripts/generate-schemas"


@pytest.mark.parametrize("family", FAMILIES)
def test_every_type_and_field_has_a_description(family):
    jsonschema.Draft7Validator.check_schema(schema(family))
    bare = []
    for name, definition in schema(family)["definitions"].items():
        parts = {name: definition} | {f"{name}.{k}": v for k, v in definition.get("properties", {}).items()}
        bare += [where for where, part in parts.items() if not part.get("description")]
    assert not bare


def test_patterns_need_no_lookaround():
    patterns = [part["pattern"] for part in objects(schema("request")) if "pattern" in part]
    assert patterns
    assert not [pattern for pattern in patterns if re.search(r"\(\?<?[=!]|\\[AZ]", pattern)]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_type_has_an_example_that_the_schema_and_the_broker_accept(family):
    validator = jsonschema.Draft7Validator(schema(family))
    assert tags(family) <= examples(family).keys()
    for body in examples(family).values():
        validator.validate(json.loads(body))
        if family == "request":
            decoded = codec.decode_request(body)
        else:
            decoded = msgspec.json.decode(body, type={"reply": Reply, "event": Event}[family])
        assert json.loads(codec.encode(decoded)) == json.loads(body)


@pytest.mark.parametrize(
    "change",
    [
        {"type": "sumbit"},
        {"job_id": "a.b"},
        {"job_id": "x" * 129},
        {"job": {}},
        {"job": {"script": "true", "resources": {"memroy": "1G"}}},
        {"job": {"script": "true", "resources": {"memory": 8}}},
        {"job": {"script": "true", "resources": {"nodes": 0}}},
        {"job": {"script": "true", "env": {"A B": "1"}}},
        {"job": {"script": "true\0"}},
        {"job": {"script": "true", "after": [{"job_id": "a", "on": "ok"}]}},
    ],
    ids=str,
)
def test_the_schema_refuses_what_the_broker_refuses(change):
    request = json.loads(examples("request")["submit-minimal"]) | change
    assert not jsonschema.Draft7Validator(schema("request")).is_valid(request)
    with pytest.raises(Refusal):
        codec.decode_request(json.dumps(request).encode())


@pytest.mark.parametrize("family", ["reply", "event"])
def test_readers_are_told_to_ignore_new_fields(family):
    assert not [part for part in objects(schema(family)) if part.get("additionalProperties") is False]


def test_the_official_parser_accepts_the_asyncapi_document():
    parsed = parse_asyncapi(SCHEMAS / "asyncapi.yaml")
    # 3.0 is what most tools read, and the parser would rather have its latest.
    assert [f for f in parsed["findings"] if f["code"] != "asyncapi-latest-version"] == []
    received = [operation for operation in parsed["operations"] if operation["action"] == "receive"]
    sent = [operation for operation in parsed["operations"] if operation["action"] == "send"]
    routed = {kind for kinds in LANES.values() for kind in kinds}
    assert {name for operation in received for name in operation["messages"]} == tags("request") == routed
    assert {name for operation in received for name in operation["replies"]} == tags("reply")
    assert {name for operation in sent for name in operation["messages"]} == tags("event")


def test_the_official_parser_finds_a_payload_that_is_missing(tmp_path):
    document = yaml.safe_load((SCHEMAS / "asyncapi.yaml").read_text())
    document["components"]["messages"]["request.get"]["payload"]["$ref"] += "Nothing"
    (tmp_path / "asyncapi.yaml").write_text(json.dumps(document))
    for family in FAMILIES:
        (tmp_path / f"{family}.schema.json").write_text(json.dumps(schema(family)))
    assert "invalid-ref" in [f["code"] for f in parse_asyncapi(tmp_path / "asyncapi.yaml")["findings"]]


def test_the_npm_lock_files_name_no_address():
    root = SCHEMAS.parent
    for project in ("tests/repo/contract", "examples/javascript"):
        assert "://" not in (root / project / "package-lock.json").read_text()
