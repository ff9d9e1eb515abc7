"""Rewrites the parts of protos/search.proto and docs/reference.md that derive from the option declarations.

`make generate` runs it, and then regenerates the gRPC stubs.
"""

import re
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from thoughtbeam.cli.options import NO_FLAGS
from thoughtbeam.cli.service import FILE_ONLY
from thoughtbeam.models.families import format_family_table
from thoughtbeam.policies.registry import list_builtin_option_fields
from thoughtbeam.schema.base import DEFAULT_TEXT, PROTO_NUMBER
from thoughtbeam.schema.options import Options, Query, SearchOptions
from thoughtbeam.settings import Settings

ROOT = Path(__file__).parents[1]
Fields = dict[str, FieldInfo]

_PROTO_TYPES = {"string": "string", "number": "double", "boolean": "bool", "object": "string"}
_GENERATED_BLOCK = re.compile(r"^(.*BEGIN GENERATED (\w+).*\n)(?s:.*?)(?=^.*END GENERATED)", re.MULTILINE)


def get_proto_type(field: FieldInfo) -> str:
    """Return the narrowest type that holds the field's range. An integer with no upper bound is an int32."""
    schema = TypeAdapter(field.rebuild_annotation()).json_schema()
    schema = schema.get("anyOf", [schema])[0]
    label, schema = ("repeated", schema["items"]) if schema["type"] == "array" else ("optional", schema)
    if "$ref" in schema:
        return f"{label} {schema['$ref'].rpartition('/')[2]}"
    if schema["type"] != "integer":
        return f"{label} {_PROTO_TYPES[schema['type']]}"
    limit = schema.get("exclusiveMaximum", 0)
    return f"{label} {'int32' if limit <= 2**31 else 'uint32' if limit == 2**32 else 'int64'}"


def get_annotation(field: FieldInfo, key: str) -> Any:
    return (field.json_schema_extra or {}).get(key)


def format_proto_fields(fields: Fields) -> str:
    numbers = {name: get_annotation(field, PROTO_NUMBER) for name, field in fields.items()}
    return "".join(
        f"  {get_proto_type(fields[name])} {name} = {numbers[name]};\n"
        for name in sorted(fields, key=numbers.get)
    )


def format_table(title: str, fields: Fields, names_without_flag: set[str]) -> str:
    rows = [f"| {title} | Meaning | Default |", "|---|---|---|"]
    for name, field in fields.items():
        meaning = " ".join(field.description.split()) + " (No flag.)" * (name in names_without_flag)
        rows.append(f"| `{name}` | {meaning} | {get_annotation(field, DEFAULT_TEXT) or field.default} |")
    return "\n" + "\n".join(rows) + "\n\n"


def build_blocks() -> dict[str, str]:
    method_fields = {name: field for name, (_, field) in list_builtin_option_fields().items()}
    prompt_names = {"question", "messages", "prompt", "prompt_token_ids"}
    general_fields = {"method": Query.model_fields["method"], **Query.model_fields}
    general_fields = {name: field for name, field in general_fields.items() if name not in prompt_names}
    query_only_names = Query.model_fields.keys() - Options.model_fields.keys() - {"background", "row"}
    return {
        "query": format_proto_fields(Query.model_fields | method_fields),
        "search_settings": format_proto_fields(SearchOptions.model_fields | method_fields),
        "general_options": format_table("Option", general_fields, {*NO_FLAGS, *query_only_names}),
        "method_options": format_table("Option", method_fields, set()),
        "families": f"\n{format_family_table()}\n",
        "settings": format_table("Setting", Settings.model_fields, set(FILE_ONLY)),
    }


def generate_files() -> dict[Path, str]:
    """Return the up-to-date content of each file that has generated blocks."""
    blocks = build_blocks()
    return {
        path: _GENERATED_BLOCK.sub(lambda match: match[1] + blocks[match[2]], path.read_text())
        for path in (ROOT / "protos/search.proto", ROOT / "docs/reference.md", ROOT / "docs/models.md")
    }


if __name__ == "__main__":
    for path, content in generate_files().items():
        path.write_text(content)
