"""Which column plays which part, from the recipe or from the names that data sets commonly use."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from lora_bridge.data.rows import RowError, plain_name
from lora_bridge.errors import did_you_mean
from lora_bridge.recipe.schema import ColumnsSection

_MESSAGES = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "problem", "query")
_COMPLETIONS = ("completion", "output", "response", "answer", "solution")
# In order of preference: a data set with a short answer and a worked solution is graded on the answer.
_LABELS = ("label", "reward_model", "ground_truth", "final_answer", "answer", "solution", *_COMPLETIONS[:3])


@dataclass(frozen=True)
class Layout:
    """The plain name of the column for each part; None for a part that the rows lack."""

    messages: str | None = None
    prompt: str | None = None
    context: str | None = None
    completion: str | None = None
    text: str | None = None
    label: str | None = None


@lru_cache(maxsize=256)
def _plain_names(names: tuple[str, ...]) -> tuple[str, ...]:
    spellings: dict[str, str] = {}
    for name in names:
        if (first := spellings.setdefault(plain_name(name), name)) != name:
            raise RowError(f"fields {first!r} and {name!r} differ only in letter case or spacing. Rename one.")
    return tuple(spellings)


def with_plain_names(values: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(_plain_names(tuple(values)), values.values(), strict=True))


def cell(values: dict[str, Any], column: str) -> Any:
    """The value of a column, or of a key inside one (`reward_model.ground_truth`); None if there is none."""
    if column in values:
        return values[column]
    outer, _, inner = column.partition(".")
    return cell(with_plain_names(values[outer]), inner) if isinstance(values.get(outer), dict) else None


def _named(names: Collection[str], columns: ColumnsSection, part: str) -> str | None:
    wanted = getattr(columns, part)
    if wanted is None:
        return None
    name = plain_name(wanted)
    if name not in names and name.partition(".")[0] not in names:
        hint = did_you_mean(name, names)
        raise RowError(f"field {wanted!r} (data.columns.{part}) is missing. The row has {_listed(names)}.{hint}")
    return name


def _usual(names: Collection[str], candidates: tuple[str, ...], part: str) -> str | None:
    found = [name for name in candidates if name in names]
    if len(found) > 1:
        raise RowError(f"fields {_listed(found)} could each be the {part}. Choose one with data.columns.{part}.")
    return found[0] if found else None


def usual_completion(names: Collection[str]) -> str | None:
    return _usual(names, _COMPLETIONS, "completion")


def _listed(names: Collection[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:20]) or "no fields"


@lru_cache(maxsize=256)
def find_layout(names: tuple[str, ...], columns: ColumnsSection, for_sft: bool) -> Layout:
    """The layout of a row with these plain column names. Columns that the recipe names come first."""
    # In GRPO the answer that SFT would learn is the label, unless another is named.
    label_part = "completion" if columns.completion and not columns.label else "label"
    parts = ("messages", "prompt", "completion", "text") if for_sft else ("messages", "prompt", label_part)
    named = {part: _named(names, columns, part) for part in parts}
    messages, prompt, text = (named.get(part) for part in ("messages", "prompt", "text"))
    completion = named["completion"] if for_sft else None
    if (messages and prompt) or (text and (messages or prompt or completion)):
        raise RowError("data.columns can name messages or prompt, with a completion, or else text. Keep one of these.")
    if text:
        return Layout(text=text)
    free = [name for name in names if name not in named.values()]
    label = None if for_sft else named[label_part] or next((name for name in _LABELS if name in free), None)
    if not (messages or prompt or (completion and any(name in free for name in _PROMPTS))):
        messages = _usual(free, _MESSAGES, "messages")
    if messages:
        return Layout(messages=messages, completion=completion, label=label)
    prompt = prompt or _usual(free, _PROMPTS, "prompt") or _usual(free, ("input",), "prompt")
    if for_sft:
        completion = completion or usual_completion(free)
    if prompt and (completion or not for_sft):
        context = next((name for name in ("input", "context") if name in free and name != prompt), None)
        return Layout(prompt=prompt, context=context, completion=completion, label=label)
    if for_sft and "text" in free and not (prompt or completion):
        return Layout(text="text")
    lacking, usual = ("completion", _COMPLETIONS) if prompt else ("prompt", _PROMPTS + _MESSAGES[:2])
    raise RowError(
        f"no field holds the {lacking}. The row has {_listed(names)}; expected one of {_listed(usual)}. "
        f"Add it, or name your own fields in data.columns ({', '.join(parts)})."
    )


def is_header(cells: list[str], columns: ColumnsSection, for_sft: bool) -> bool:
    """Whether a line of a table names columns to train on. An ambiguous header counts, to be refused as one."""
    names = tuple(map(plain_name, cells))
    if sum(name in _MESSAGES + _PROMPTS + _COMPLETIONS for name in names) > 1:
        return True
    try:
        find_layout(names, columns, for_sft)
    except RowError:
        return False
    return True
