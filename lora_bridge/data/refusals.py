"""Refuses the rows on which training would learn something other than what they mean."""

import re
from typing import Any

from lora_bridge.data.cells import as_flag, is_filled
from lora_bridge.data.columns import PREFERENCE_ROW, ColumnRoles, cell
from lora_bridge.data.rows import RowError
from lora_bridge.recipe.schema import ColumnsSection

_MEDIA = ("image", "images", "image_url", "image_path", "video", "videos", "audio", "audios")
_VERDICTS = ("label", "kto_tag")
_SUSPECTS = frozenset((*_MEDIA, *_VERDICTS, "chosen"))
_ZERO = re.compile(r"(?<![\d.])0(?!\d)")


def refuse_unlearnable(values: dict[str, Any], roles: ColumnRoles, columns: ColumnsSection) -> None:
    """Raises for a row that has pictures or other media, a preference between answers, or an answer to avoid.

    A recipe that names all the columns to train on is taken at its word, and the summary names the others as unused.
    """
    if _SUSPECTS.isdisjoint(values) or columns.text or columns.messages or (columns.prompt and columns.completion):
        return
    answer = roles.completion or roles.messages or roles.text
    others = {name: value for name, value in values.items() if name not in (roles.prompt, answer) and is_filled(value)}
    refuse_media(others, roles)
    if roles.text:
        return
    for name in _VERDICTS:
        if as_flag(others.get(name)) is False and _is_verdict(name, values, roles):
            raise RowError(
                f"field {name!r} is {str(others[name]).strip().lower()}, which in preference data (KTO) marks an "
                "answer to avoid, and SFT would learn it. "
                f"Remove these rows or, if it means something else, set {_naming_overrides(roles)}."
            )
    is_preference = "chosen" in others and "rejected" in others and not columns.completion
    if is_preference and cell(values, str(answer)) != others["chosen"]:
        raise RowError(PREFERENCE_ROW)


def refuse_media(values: dict[str, Any], roles: ColumnRoles) -> None:
    """Raises if one of the columns in `values` has pictures or other media."""
    for name in _MEDIA:
        if is_filled(values.get(name)) and values[name] != "[]":
            raise RowError(
                f"field {name!r} holds images or other media, and only text can be trained on. "
                f"Remove these rows or, if their text stands alone, set {_naming_overrides(roles)}."
            )


def _is_verdict(name: str, values: dict[str, Any], roles: ColumnRoles) -> bool:
    """Tells whether a column that is false or 0 judges the row's answer.

    A `label` of 0 may also be a class or a result. It counts only beside the columns of TRL's KTO data, and only if
    the completion has no 0 in it.
    """
    if name == "kto_tag" or str(values.get(name)).strip().lower() == "false":
        return True
    has_kto_columns = (roles.prompt, roles.completion) == ("prompt", "completion")
    return has_kto_columns and not _ZERO.search(str(values.get("completion")))


def _naming_overrides(roles: ColumnRoles) -> str:
    """Returns the overrides that name the columns which the row would be trained on."""
    columns = {role: getattr(roles, role) for role in ("messages", "prompt", "completion", "text")}
    if roles.chosen:
        columns = {"chosen": roles.chosen, "rejected": roles.rejected}
    return " ".join(f"data.columns.{role}={name}" for role, name in columns.items() if name)
