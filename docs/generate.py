"""Writes the JSON Schema of recipes, and from it the reference of their keys. Run by ``make docs``.

A key's description is the docstring below its field.
"""

import ast
import inspect
import json
from itertools import pairwise
from pathlib import Path

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from dali_mm.formats.registry import BUILT_IN_FORMATS
from dali_mm.recipe.options import Options
from dali_mm.recipe.recipe import Recipe
from dali_mm.recipe.sources import SourceOptions
from dali_mm.sources.kinds import KINDS
from dali_mm.sources.scenes.layouts import LAYOUTS

ROOT = Path(__file__).parents[1]
TYPES = {"string": "text", "integer": "whole number", "boolean": "true or false", "object": "mapping"}
HEADING = """\
# Recipe keys

<!-- Written by `make docs` from the models. -->

This page lists every key of a recipe. [Recipes](recipes.md) explains how they work together. A range is
written as `[least, greatest]`, or as one number.
"""


def descriptions(model: type) -> dict[str, str]:
    found = {}
    for base in (base for base in reversed(model.__mro__) if issubclass(base, Options)):
        for field, below in pairwise(ast.parse(inspect.getsource(base)).body[0].body):
            if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
                found[field.target.id] = " ".join(below.value.value.split())
    return found


class Schemas(GenerateJsonSchema):
    def model_schema(self, schema):
        described, own = super().model_schema(schema), descriptions(schema["cls"])
        described.pop("description", None)
        for key in own.keys() & described["properties"].keys():
            described["properties"][key]["description"] = own[key]
        return described

    def function_before_schema(self, schema):
        """What each of our validators takes, beside what it gives."""
        inner, name = super().function_before_schema(schema), schema["function"]["function"].__name__
        if name in ("_as_range", "as_several", "_as_names"):
            one = inner["prefixItems"][0] if name == "_as_range" else inner["items"]
            return {"anyOf": [inner | {"title": "range"} if name == "_as_range" else inner, one]}
        if name == "_as_layout":
            return {"anyOf": [{"enum": ["auto", *LAYOUTS]}, inner["anyOf"][1]]}
        if name == "_as_data":
            return {"anyOf": [{"type": "string"}, {"type": "array"}]}
        return {"type": "string"} if name in ("as_location", "_as_tokenizer") else inner

    def callable_schema(self, schema):
        return {"not": {}, "title": "function"}

    def field_title_should_be_set(self, schema):
        return False


KIND_MODELS = {kind: KINDS[kind].options for kind in KINDS}
FORMAT_MODELS = {name: format_.options_type for name, format_ in BUILT_IN_FORMATS.items()}


def recipe_schema() -> dict:
    models = [Recipe, SourceOptions, *KIND_MODELS.values(), *FORMAT_MODELS.values()]
    definitions = models_json_schema([(m, "validation") for m in models], schema_generator=Schemas)[1][
        "$defs"
    ]

    def by(key: str, known: dict) -> list:
        return [
            {"if": {"properties": {key: {"const": name}}}, "then": {"$ref": f"#/$defs/{model.__name__}"}}
            for name, model in known.items()
        ]

    definitions["SourceEntry"] = {"type": "object", "required": ["kind"], "allOf": by("kind", KIND_MODELS)}
    names = {"enum": [*FORMAT_MODELS]}
    keys = {"type": "object", "required": ["name"], "properties": {"name": names}}
    definitions["FormatEntry"] = {"anyOf": [names, keys | {"allOf": by("name", FORMAT_MODELS)}]}
    top = definitions.pop("Recipe")
    top["properties"]["format"]["default"] = "g2vlm"
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **top, "$defs": definitions}


def values(schema: dict) -> str:
    if "/Sides" in json.dumps(schema):
        return "list of " * ("'items'" in str(schema)) + "`{width, height}`"
    if "anyOf" in schema:
        ranges = [one for one in schema["anyOf"] if one.get("title") == "range"]
        listed = [one for one in schema["anyOf"] if one.get("type") == "array" and one.get("items")]
        own = ranges or listed or [one for one in schema["anyOf"] if one.get("type") != "null"]
        return " or ".join(dict.fromkeys(map(values, own)))
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{one}`" for one in schema.get("enum", [schema.get("const")]))
    if schema.get("type") == "array":
        if "prefixItems" in schema:
            return f"{len(schema['prefixItems'])} numbers" + ", or one" * ("title" in schema)
        return f"list of {values(schema['items'])}" if "enum" in schema.get("items", {}) else "list"
    kind = "mapping" if "$ref" in schema else schema.get("type", schema.get("title", "text"))
    bounds = (
        f" from {schema['minimum']:g} to {schema['maximum']:.10g}"
        if {"minimum", "maximum"} <= {*schema}
        else ""
    )
    return TYPES.get(kind, kind) + bounds


def reference(schema: dict) -> str:
    definitions, sections, told = schema["$defs"], [HEADING], {}

    def section(title: str, model: dict, prefix: str = "", without: dict | None = None) -> None:
        rows, inner = [], []
        for key, own in model["properties"].items():
            if own == (without or {}).get(key) or (key == "name" and title.startswith("`format")):
                continue
            default = own.get("default")
            default = "" if default is None or isinstance(default, dict) else json.dumps(default).strip('"')
            default = "required" if key in model.get("required", ()) else default and f"`{default}`"
            meaning = own["description"].replace("|", "\\|")
            kinds = "text or mapping" if key == "format" else values(own)
            rows.append(f"| `{key}` | {kinds} | {default} | {meaning} |")
            named = [one["$ref"].rpartition("/")[2] for one in own.get("anyOf", [own]) if "$ref" in one]
            inner += [(key, name) for name in named if name not in ("FormatEntry", "Sides")]
        table = "\n".join(["| Key | Values | Default | Meaning |", "|---|---|---|---|", *rows])
        sections.append(f"## {title}\n\n{table if rows else 'It has no keys.'}\n")
        for key, name in inner:
            if name in told:
                sections.append(f"`{prefix}{key}` has the same keys.\n")
            else:
                told[name] = True
                section(f"`{prefix}{key}`", definitions[name])

    section("Top level", schema)
    section("Every source", common := definitions["SourceOptions"])
    for kind, model in KIND_MODELS.items():
        section(f"`kind: {kind}`", definitions[model.__name__], without=common["properties"])
    for name, model in FORMAT_MODELS.items():
        section(f"`format: {name}`", definitions[model.__name__], "format.")
    return "\n".join(sections)


def generated() -> dict[Path, str]:
    schema = recipe_schema()
    return {
        ROOT / "dali_mm/recipe.schema.json": json.dumps(schema, indent=1) + "\n",
        ROOT / "docs/reference.md": reference(schema),
    }


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
