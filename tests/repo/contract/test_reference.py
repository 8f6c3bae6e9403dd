"""docs/messages.md leaves nothing of the contract out, and its examples are valid."""

import json
import re

import jsonschema
import pytest
import yaml

from broker.messages.job import Job, Resources
from broker.messages.states import Code, Reason, State
from scripts.generate import FOLDER, json_schema

PAGE = (FOLDER.parent / "docs/messages.md").read_text()
ROWS = [line.split("|")[1:-1] for line in PAGE.splitlines() if line.startswith("| `")]


def words(text):
    return set(re.findall(r"`([^`]+)`", text))


def row(name):
    return "|".join(next(cells for cells in ROWS if name in words(cells[0])))


def test_every_state_reason_code_and_field_of_a_job_has_its_row():
    headings = {word for cells in ROWS for word in words(cells[0])}
    assert {*State, *Reason, *Code, *Job.__struct_fields__} <= headings
    assert set(Resources.__struct_fields__) <= words(row("resources"))


@pytest.mark.parametrize("kind", json_schema.REQUESTS.kinds, ids=json_schema.tag)
def test_a_requests_row_has_all_its_fields(kind):
    assert set(kind.__struct_fields__) - {"request_id", "if_seq"} <= words(row(json_schema.tag(kind)))


def test_every_event_is_listed_with_its_routing_key():
    channels = yaml.safe_load((FOLDER / "asyncapi.yaml").read_text())["channels"]
    for name in map(json_schema.tag, json_schema.EVENTS.kinds):
        assert channels[f"event.{name}"]["address"].replace("{", "<").replace("}", ">") in words(row(name))


def test_the_messages_shown_are_valid():
    shown = re.findall(r"```json\n(.*?)```", PAGE, re.DOTALL)
    for family, text in zip(json_schema.FAMILIES, shown, strict=True):
        jsonschema.validate(json.loads(text), json_schema.document(family))
