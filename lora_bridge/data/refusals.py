"""Refuses the rows on which SFT would learn something other than what they mean."""

from typing import Any

from lora_bridge.data.cells import is_filled
from lora_bridge.data.columns import PREFERENCE_ROW, ColumnRoles, cell
from lora_bridge.data.rows import RowError
from lora_bridge.recipe.schema import ColumnsSection

_MEDIA = ("image", "images", "image_url", "image_path", "video", "videos", "audio", "audios")
_VERDICTS = ("label", "kto_tag")
_SUSPECTS = frozenset((*_MEDIA, *_VERDICTS, "chosen"))


def refuse_unlearnable(values: dict[str, Any], roles: ColumnRoles, columns: ColumnsSection) -> None:
    """Raises for a row that has pictures or other media, a preference between answers, or an answer to avoid."""
    if _SUSPECTS.isdisjoint(values):
        return
    answer = roles.completion or roles.messages
    others = {name: value for name, value in values.items() if name not in (roles.prompt, answer) and is_filled(value)}
    for name in _MEDIA:
        if name in others and others[name] != "[]":
            raise RowError(
                f"field {name!r} holds images or other media, and only text can be trained on. "
                "Remove these rows or, if their text stands alone, the field."
            )
    for name in _VERDICTS:
        if str(others.get(name)).strip().lower() == "false":
            raise RowError(
                f"field {name!r} is false, which in preference data (KTO) marks an answer to avoid, and SFT would "
                "learn it. Remove these rows or, if it means something else, rename the field."
            )
    is_named = columns.completion or columns.messages
    if "chosen" in others and "rejected" in others and not is_named and cell(values, str(answer)) != others["chosen"]:
        raise RowError(PREFERENCE_ROW)
