"""Describes a tool's function as a JSON schema, in the plain form that chat templates can write out."""

import inspect
import re
from collections.abc import Callable
from typing import Any

from pydantic import PydanticUserError, TypeAdapter

from lora_bridge.errors import UserError

_SECTION = re.compile(r"^(Args|Arguments|Returns|Raises):\s*$", re.MULTILINE)
_NULL = {"type": "null"}


def schema_of(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    """Describes a function by its annotations and its docstring, which may have a Google-style `Args:` section."""
    for parameter in inspect.signature(function).parameters.values():
        is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if not is_named or parameter.annotation is parameter.empty:
            raise UserError(
                f"the parameter {parameter.name!r} of {name} must be a named one with a type, as in `city: str`. "
                "If the function is no tool, start its name with an underscore."
            )
    try:
        parameters = TypeAdapter(function).json_schema()  # type: ignore[arg-type]
    except PydanticUserError:
        raise UserError(f"{name} has a parameter whose type cannot be written as JSON.") from None
    parameters.pop("additionalProperties", None)
    definitions = parameters.pop("$defs", {})
    parameters = _plain(parameters, definitions)
    summary, *sections = _SECTION.split(inspect.getdoc(function) or "")
    described = "".join(text for title, text in zip(sections[::2], sections[1::2], strict=True) if "Arg" in title)
    for key, schema in parameters["properties"].items():
        if found := re.search(rf"^( +){key}(?: \(.*?\))?:(.*(?:\n\1 +.*)*)", described, re.MULTILINE):
            schema["description"] = " ".join(found[2].split())
    return {"type": "function", "function": {"name": name, "description": summary.strip(), "parameters": parameters}}


def _plain(schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """Writes out references, and marks optional types as transformers does. gpt-oss's template would show `any`."""
    schema = {key: value for key, value in schema.items() if key not in ("title", "discriminator")}
    if reference := schema.pop("$ref", None):
        name = reference.rpartition("/")[2]
        # Inside its own definition, a recursive type is just an object.
        return _plain(definitions[name] | schema, definitions | {name: {"type": "object"}})
    if len(options := schema.get("anyOf", ())) == 2 and _NULL in options:
        del schema["anyOf"]
        return _plain(options[1 - options.index(_NULL)] | schema | {"nullable": True}, definitions)
    if "enum" in schema and not isinstance(schema.get("default"), str):  # That template would fail on it.
        schema.pop("default", None)
    for key, value in schema.items():
        if key == "properties":
            schema[key] = {name: _plain(each, definitions) for name, each in value.items()}
        elif key in ("anyOf", "oneOf", "prefixItems"):
            schema[key] = [_plain(each, definitions) for each in value]
        elif key in ("items", "additionalProperties", "propertyNames") and isinstance(value, dict):
            schema[key] = _plain(value, definitions)
    return schema
