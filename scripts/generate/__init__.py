"""The files of schemas/, made from the structs in broker/messages/."""

import json
from pathlib import Path

import msgspec
import yaml

from . import asyncapi, json_schema, openapi, samples

FOLDER = Path(__file__).resolve().parents[2] / "schemas"


def files() -> dict[str, str]:
    """The text of every file, by its path inside the folder."""
    made = {"asyncapi.yaml": _yaml(asyncapi.document()), "openapi.json": _json(openapi.document())}
    for family in json_schema.FAMILIES:
        made[family.file] = _json(json_schema.document(family))
        for kind in family.kinds:
            for name, sample in samples.of(kind).items():
                made[f"examples/{family.name}/{name}.json"] = _json(msgspec.to_builtins(sample))
    return made


def _json(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


def _yaml(value: object) -> str:
    # The round trip through JSON copies shared objects, for which YAML would otherwise write anchors.
    text = yaml.safe_dump(json.loads(_json(value)), sort_keys=False, allow_unicode=True, width=110)
    return f"# Written by ./scripts/generate-schemas.\n{text}"
