"""Converts tool schemas and tool calls, in today's and in older formats, to the form that chat templates read."""

from contextlib import suppress
from typing import Any

from lora_bridge.data.cells import as_objects, as_structure, as_text, is_filled
from lora_bridge.data.rows import RowError

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
# These say where a call stands in its format, and nothing about the call.
_ENVELOPE_KEYS = ("id", "type", "index", "function")


class SpeltArguments(dict[str, Any]):
    """A call's arguments that were saved as JSON text, with that text, for the templates that want it."""

    def __init__(self, arguments: dict[str, Any], spelling: str) -> None:
        super().__init__(arguments)
        self.spelling = spelling


def as_tool_call(call: dict[str, Any], field: str, unused_keys: list[str]) -> dict[str, Any]:
    """Returns one call in the templates' form. The keys that it has no place for are added to `unused_keys`."""
    function = as_structure(call.get("function"), f"{field}.function") or call
    if not isinstance(function, dict):
        raise RowError(f"field '{field}.function' must be an object with a name and arguments.")
    key = next((key for key in _ARGUMENT_KEYS if is_filled(function.get(key))), "arguments")
    saved = function.get(key)
    # OpenAI's format has the arguments as JSON text, which most templates would put in quotes a second time.
    arguments = as_structure(saved, f"{field}.{key}") or {}
    if isinstance(saved, str) and isinstance(arguments, dict) and saved.lstrip("{ \n").startswith('"'):
        arguments = SpeltArguments(arguments, saved)
    name = as_text(function.get("name"), f"{field}.name")
    for other, value in (call | function).items():
        if other not in (*_ENVELOPE_KEYS, "name", key) and is_filled(value):
            unused_keys.append(f"tool_calls.{other}")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def read_tools(values: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Returns the schemas in a row's `tools` column or, as OpenAI's older rows have them, in `functions`."""
    schemas: list[dict[str, Any]] = []
    if "tools" in values and (tools := as_structure(values["tools"], "tools")):
        schemas = as_objects(tools, "tools")
    elif _holds_schemas(values.get("functions")):
        schemas = as_objects(values["functions"], "functions")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in schemas] or None


def _holds_schemas(value: Any) -> bool:
    """Tells tool schemas from whatever else a column called `functions` may hold, such as source code."""
    if value is not None:
        with suppress(RowError):
            return all("name" in item or "function" in item for item in as_objects(value, "functions"))
    return False
