"""`make docs`: the study file's reference and its JSON Schema, from the settings' own declarations."""

import dataclasses
import json
import re
import typing
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from search_spaces.config.keys import as_text, declared_keys
from search_spaces.config.settings import Settings
from search_spaces.config.study import Range, Search, StudySettings

MARK = "<!-- The rest is written by `make docs`. -->\n"


def _table(section: type, prefix: str = "") -> str:
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, field, types in declared_keys(section, prefix):
        if all(map(dataclasses.is_dataclass, types)) and key != "collection":
            continue
        has_default = field.default not in (dataclasses.MISSING, None, "", ())
        default = f"`{as_text(field.default)}`" if has_default else ""
        literals = [kind for kind in types if typing.get_origin(kind) is typing.Literal]
        words = [f"`{word}`" for literal in literals for word in typing.get_args(literal)]
        choices = f" One of {', '.join(words)}." if len(words) > 1 else ""
        rows.append(f"| `{key}` | {default} | {field.metadata['description']}{choices} |")
    return "\n".join(rows)


def reference() -> str:
    """Write the tables of keys."""
    tables = {
        "Keys of the whole study": _table(StudySettings),
        "Settings": _table(Settings),
        "Keys of a search": _table(Search, "search.")
        + _table(Range, "search.space.KEY.").partition("|---|---|---|")[2],
    }
    return "".join(f"\n## {title}\n\n{table}\n" for title, table in tables.items())


def schema() -> str:
    """Write the JSON Schema that editors read."""
    header, settings, search = (
        TypeAdapter(section).json_schema() for section in (StudySettings, Settings, Search)
    )
    definitions: dict[str, Any] = (
        header["$defs"] | settings["$defs"] | search.pop("$defs") | {"Search": search}
    )
    search["properties"]["space"]["additionalProperties"] = {
        "anyOf": [{"$ref": "#/$defs/Range"}, {"type": "array"}]
    }
    for definition in definitions.values():
        definition["additionalProperties"] = False
    mapping = {"type": "object", "patternProperties": {r"\.": {}}, "additionalProperties": False}
    grid = {"type": "object", "description": "Dotted key to a list of values."}
    own = {"grid": grid, "search": {"$ref": "#/$defs/Search"}, "seeds": header["properties"]["seeds"]}
    own["use_winner_of"] = {
        "type": "string",
        "description": "An experiment whose search gives this one its values.",
    }
    experiment = mapping | {"type": ["object", "null"], "properties": settings["properties"] | own}
    keys = header["properties"] | settings["properties"]
    keys["collection"] = {"anyOf": [{"type": "string"}, keys["collection"]]}
    keys["tests"]["additionalProperties"] = {"anyOf": [{"type": "string"}, {"$ref": "#/$defs/Source"}]}
    definitions["Trust"]["properties"]["escape"]["type"] = ["number", "string"]
    keys["experiments"] = {"type": "object", "additionalProperties": experiment, "minProperties": 1}
    variant = mapping | {
        "type": ["object", "null"],
        "properties": settings["properties"] | {"search": own["search"]},
    }
    keys["variants"] = {"type": "object", "additionalProperties": variant}
    definitions["Source"] |= mapping
    whole = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "Longtail study", **mapping}
    text = json.dumps(
        whole | {"required": ["collection", "experiments"], "properties": keys, "$defs": definitions},
        indent=1,
    )
    return re.sub(r"\n {4,}", " ", text) + "\n"


if __name__ == "__main__":
    page = Path(__file__).parent / "study-file.md"
    page.write_text(page.read_text().partition(MARK)[0] + MARK + reference())
    page.with_name("study.schema.json").write_text(schema())
