"""Flattens the schema into dotted keys such as `train.lr`, and converts what a user typed to each key's type."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from lora_bridge.errors import UserError, did_you_mean
from lora_bridge.recipe.other_trainers import advice_for
from lora_bridge.recipe.schema import Recipe, Section
from lora_bridge.recipe.yaml_text import Unquoted, guess_types, parse_yaml


@dataclass(frozen=True)
class RecipeKey:
    """Describes one dotted key, and reads values for it."""

    name: str
    field: FieldInfo

    @property
    def kinds(self) -> set[Any]:
        """Returns the outer types that the key accepts, such as str, list, dict, NoneType, Literal or int."""
        return {get_origin(choice) or choice for choice in _union_members(self.field.annotation)}

    def parse_override(self, text: str) -> Any:
        """Parses the text after `key=` on the command line.

        Text values and unquoted lists bypass YAML, which would give `:`, `#` and `*` a meaning.
        """
        if self.kinds & {list, tuple} and not re.search("['\"]", text):
            # YAML would take the wildcard in [*.q_proj] for an alias.
            return Unquoted(re.sub(r"^\[(.*)\]$", r"\1", text.strip()))
        is_collection = (dict in self.kinds and text.startswith("{")) or (list in self.kinds and text.startswith("["))
        if str in self.kinds and not is_collection:
            return Unquoted(text)
        return parse_yaml(text, f"override {self.name}") if text.strip() else Unquoted("")

    def read(self, value: Any) -> Any:
        """Converts `value` to the key's type and validates it. Raises a UserError that says what is wrong."""
        adapter: TypeAdapter[Any] = TypeAdapter(self.field.rebuild_annotation(), config=Section.model_config)
        try:
            typed = adapter.validate_python(self._coerce(value))
        except ValidationError as error:
            raise UserError(self._explain(value, error)) from None
        if isinstance(typed, str) and not typed.strip() and NoneType not in self.kinds:
            raise UserError(f"{self.name} is empty. Give it a value.")
        return typed

    def _coerce(self, value: Any) -> Any:
        """Decides from the key's type whether an unquoted scalar means null, a list, text, a number or a boolean."""
        kinds = self.kinds
        is_null = isinstance(value, Unquoted) and value.is_null
        if NoneType in kinds and (is_null or (value in ("none", "None") and str not in kinds)):
            return None
        if is_null and value != "~" and str in kinds:
            return ""
        if kinds & {list, tuple}:
            if isinstance(value, str):
                # A comma inside a wildcard's brackets, as in layers.[0,1].*, does not end an item.
                value = [] if is_null else [item.strip() for item in re.split(r",(?![\d,-]{0,40}\])", value)]
                value = [item for item in value if item]
            return [str(item) if isinstance(item, str) else item for item in value] if type(value) is list else value
        if isinstance(value, str) and str in kinds:
            return str(value)
        guessed = guess_types(Unquoted(value) if isinstance(value, str) else value)
        if guessed is None and kinds == {dict}:
            return {}
        if isinstance(guessed, bool) and bool not in kinds:
            return str(value)  # pydantic would take true for 1.
        return guessed

    def _explain(self, value: Any, error: ValidationError) -> str:
        """Rewrites pydantic's errors as one sentence about this key, with a hint where there is one."""
        reasons = dict.fromkeys(re.sub(r", (unable|got) .*", "", detail["msg"]) for detail in error.errors())
        reason = "; ".join(reasons).replace("; Input should be", ", or").replace("Input should", "it should")
        reason = reason.replace("Field required", "it has too few items").replace(" after validation", "")
        shown = repr(value) if len(repr(value)) <= 80 else f"{repr(value)[:77]}..."
        hint = ""
        if isinstance(value, str):
            words = [w for c in _union_members(self.field.annotation) if get_origin(c) is Literal for w in get_args(c)]
            hint = did_you_mean(value.lower(), map(str, words))
            if re.fullmatch(r"[-+]?\d+,[\d,.eE-]+", value):
                hint = " Write numbers without commas, with a point for decimals."
        return f"{self.name} cannot be {shown}: {reason[0].lower()}{reason[1:]}.{hint}"


def _union_members(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return _union_members(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [choice for member in get_args(annotation) for choice in _union_members(member)]
    return [annotation]


def keys_of(section: type[Section], prefix: str = "") -> Iterator[RecipeKey]:
    """Yields the keys of `section` and of the sections inside it."""
    for name, field in section.model_fields.items():
        first = _union_members(field.annotation)[0]
        if get_origin(first) is None and isinstance(first, type) and issubclass(first, Section):
            yield from keys_of(first, f"{prefix}{name}.")
        else:
            yield RecipeKey(prefix + name, field)


KEYS = {key.name: key for key in keys_of(Recipe)}
SECTIONS = {name.rpartition(".")[0] for name in KEYS} - {""}


def mapping_that_holds(name: str) -> RecipeKey | None:
    """Returns the dict-valued key of which `name` is an entry, as `megatron.provider` for `megatron.provider.x`."""
    return next((key for key in KEYS.values() if name.startswith(f"{key.name}.") and dict in key.kinds), None)


def describe_unknown(name: str) -> str:
    """Returns the message for a key that does not exist, with the keys that may have been meant."""
    plain = name[:100].lower().replace("-", "_").replace(" ", "_")
    if advice := advice_for(plain.rpartition(".")[2]):
        return f"unknown key {name[:100]!r}. {advice}"
    if nearest := _nearest_keys(plain):
        return f"unknown key {name[:100]!r}. Did you mean {' or '.join(map(repr, nearest))}?"
    section = name.rpartition(".")[0]
    known = [other for other in (*KEYS, *sorted(SECTIONS)) if other.rpartition(".")[0] == section]
    fix = f"The keys here are {', '.join(known)}." if known else "--show without it lists every key."
    return f"unknown key {name[:100]!r}. {fix}"


def describe_flag(flag: str) -> str:
    """Returns the advice for a flag such as --learning_rate that stands for a recipe's key, or else nothing."""
    name = flag[:100].lstrip("-").lower().replace("-", "_")
    same = [key for key in KEYS if name in (key, key.replace(".", "_"), key.rpartition(".")[2])]
    advice = advice_for(name) or (same and f"Did you mean {' or '.join(map(repr, same))}?")
    return f" Settings are not flags: write them as key=value. {advice}" if advice else ""


def _nearest_keys(name: str) -> list[str]:
    """Suggests keys for `name`: the same name in another section, else a similar one here, else one anywhere."""
    names = [*KEYS, *sorted(SECTIONS), "extends"]
    section, _, leaf = name.rpartition(".")
    if same := [other for other in names if other.replace(".", "_") in (name.replace(".", "_"), leaf)]:
        return same
    if misplaced := [other for other in names if other.rpartition(".")[2] == leaf]:
        return get_close_matches(name, misplaced, n=1, cutoff=0.8) or misplaced
    neighbours = [other for other in names if other.rpartition(".")[0] == section]
    for candidates, cutoff in ((neighbours, 0.75), (names, 0.8), (neighbours, 0.5)):
        by_leaf = {other.rpartition(".")[2]: other for other in reversed(candidates)}
        if close := get_close_matches(leaf, by_leaf, n=1, cutoff=cutoff):
            return [by_leaf[close[0]]]
    return [] if neighbours else get_close_matches(name, names, n=1)
