"""Decides which column holds the prompt, the completion and so on, from the recipe or from commonly used names."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from lora_bridge.data.rows import RowError, plain_name
from lora_bridge.errors import did_you_mean
from lora_bridge.recipe.schema import ColumnsSection

_MESSAGES = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "problem", "query")
PROMPT_COLUMNS = (*_MESSAGES, *_PROMPTS)
_COMPLETIONS = ("completion", "output", "response", "answer", "solution")
# In order of preference: a data set with a short answer and a worked solution is graded on the answer.
LABELS = ("label", "reward_model", "ground_truth", "final_answer", "answer", "solution", *_COMPLETIONS[:3])
_ANSWERS_OF_A_PAIR = {"chosen": ("chosen", "chosen_response"), "rejected": ("rejected", "rejected_response")}
PREFERENCE_ROW = (
    "fields 'chosen' and 'rejected' make this a preference row, and SFT learns one answer. To learn from the pair, "
    "set task=dpo. To learn the better answer alone, set data.columns.completion=chosen, or "
    "data.columns.messages=chosen if that holds the whole conversation."
)
_CONFLICTING_ROLES = "data.columns can name messages or prompt, with a completion, or else text. Keep one of these."


@dataclass(frozen=True)
class ColumnRoles:
    """Holds the plain name (see `plain_name`) of the column that has each role, or None if no column has it."""

    messages: str | None = None
    prompt: str | None = None
    context: tuple[str, ...] = ()
    completion: str | None = None
    text: str | None = None
    label: str | None = None
    chosen: str | None = None
    rejected: str | None = None


@lru_cache(maxsize=256)
def _plain_names(names: tuple[str, ...]) -> tuple[str, ...]:
    spellings: dict[str, str] = {}
    for name in names:
        if (first := spellings.setdefault(plain_name(name), name)) != name:
            raise RowError(f"fields {first!r} and {name!r} differ only in letter case or spacing. Rename one.")
    return tuple(spellings)


def with_plain_names(values: dict[str, Any]) -> dict[str, Any]:
    """Returns `values` with each key replaced by its `plain_name`. Raises if two keys then collide."""
    return dict(zip(_plain_names(tuple(values)), values.values(), strict=True))


def cell(values: dict[str, Any], column: str) -> Any:
    """Returns the value of a column, or of a key inside one (`reward_model.ground_truth`), or None if it is absent."""
    if column in values:
        return values[column]
    outer, _, inner = column.partition(".")
    return cell(with_plain_names(values[outer]), inner) if isinstance(values.get(outer), dict) else None


def _named_column(names: Collection[str], columns: ColumnsSection, role: str) -> str | None:
    """Returns the column that `data.columns` names for `role`, if any. Raises if the row lacks it."""
    wanted = getattr(columns, role)
    if wanted is None:
        return None
    name = plain_name(wanted)
    if name not in names and name.partition(".")[0] not in names:
        hint = did_you_mean(name, names)
        raise RowError(f"field {wanted!r} (data.columns.{role}) is missing. The row has {_listed(names)}.{hint}")
    return name


def _named_columns(names: Collection[str], columns: ColumnsSection, roles: tuple[str, ...]) -> dict[str, str | None]:
    return {role: _named_column(names, columns, role) for role in roles}


def _usual_column(names: Collection[str], candidates: tuple[str, ...], role: str) -> str | None:
    """Returns the one of `candidates` that the row has, if any. Raises if it has several."""
    found = [name for name in candidates if name in names]
    if len(found) > 1:
        raise RowError(f"fields {_listed(found)} could each be the {role}. Choose one with data.columns.{role}.")
    return found[0] if found else None


def usual_completion(names: Collection[str]) -> str | None:
    """Returns the column that has a common name for a completion, such as `output` or `answer`, if there is one."""
    return _usual_column(names, _COMPLETIONS, "completion")


def _usual_prompt(names: Collection[str]) -> str | None:
    return _usual_column(names, _PROMPTS, "prompt") or _usual_column(names, ("input",), "prompt")


def _usual_context(names: Collection[str], prompt: str | None) -> tuple[str, ...]:
    """Returns which of the columns `input` and `context` to append to the prompt.

    A row with no prompt column does not use `input`: beside a conversation it is most often a copy of its start.
    """
    return tuple(
        name for name in (("input", "context") if prompt else ("context",)) if name in names and name != prompt
    )


def exchange_keys(names: Collection[str]) -> tuple[str | None, str | None]:
    """Returns the prompt's key and the completion's among `names`, going by common names. Either may be None."""
    return _usual_prompt(names), usual_completion(names)


def _no_column_for(role: str, names: Collection[str], settable_roles: Collection[str]) -> RowError:
    usual = {"completion": _COMPLETIONS, "prompt": _PROMPTS + _MESSAGES[:2], **_ANSWERS_OF_A_PAIR}[role]
    what = f"{role} answer" if role in _ANSWERS_OF_A_PAIR else role
    return RowError(
        f"no field holds the {what}. The row has {_listed(names)}; expected one of {_listed(usual)}. "
        f"Add it, or name your own fields in data.columns ({', '.join(settable_roles)})."
    )


def _listed(names: Collection[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:20]) or "no fields"


@lru_cache(maxsize=256)
def find_sft_columns(names: tuple[str, ...], columns: ColumnsSection) -> ColumnRoles:
    """Finds a conversation, a prompt with its completion, or plain text among a row's plain column names."""
    named = _named_columns(names, columns, ("messages", "prompt", "completion", "text"))
    messages, prompt, completion, text = named.values()
    if (messages and prompt) or (text and (messages or prompt or completion)):
        raise RowError(_CONFLICTING_ROLES)
    if text:
        return ColumnRoles(text=text)
    free = [name for name in names if name not in named.values()]
    if not (messages or prompt or (completion and any(name in free for name in _PROMPTS))):
        messages = _usual_column(free, _MESSAGES, "messages")
    if messages:
        return ColumnRoles(messages=messages, context=_usual_context(free, None), completion=completion)
    prompt = prompt or _usual_prompt(free)
    completion = completion or usual_completion(free)
    if prompt and completion:
        return ColumnRoles(prompt=prompt, context=_usual_context(free, prompt), completion=completion)
    if "text" in free and not (prompt or completion):
        return ColumnRoles(text="text")
    if "chosen" in free and "rejected" in free:
        raise RowError(PREFERENCE_ROW)
    raise _no_column_for("completion" if prompt else "prompt", names, named)


@lru_cache(maxsize=256)
def find_prompt_columns(names: tuple[str, ...], columns: ColumnsSection) -> ColumnRoles:
    """Finds a conversation or a prompt, and the label if there is one, among a row's plain column names."""
    # The completion that SFT would learn serves as the label, unless the recipe names another.
    label_role = "completion" if columns.completion and not columns.label else "label"
    named = _named_columns(names, columns, ("messages", "prompt", label_role))
    messages, prompt, label = named.values()
    if messages and prompt:
        raise RowError(_CONFLICTING_ROLES)
    free = [name for name in names if name not in named.values()]
    label = label or next((name for name in LABELS if name in free), None)
    if not (messages or prompt):
        messages = _usual_column(free, _MESSAGES, "messages")
    if messages:
        return ColumnRoles(messages=messages, context=_usual_context(free, None), label=label)
    if prompt := prompt or _usual_prompt(free):
        return ColumnRoles(prompt=prompt, context=_usual_context(free, prompt), label=label)
    raise _no_column_for("prompt", names, named)


@lru_cache(maxsize=256)
def find_pair_columns(names: tuple[str, ...], columns: ColumnsSection) -> ColumnRoles:
    """Finds a preference pair's two answers among a row's plain column names, and any columns that hold its prompt."""
    named = _named_columns(names, columns, ("messages", "prompt", "chosen", "rejected"))
    messages, prompt = named["messages"], named["prompt"]
    if messages and prompt:
        raise RowError("data.columns names both messages and prompt. Keep one of them.")
    free = [name for name in names if name not in named.values()]
    answers = []
    for role, usual in _ANSWERS_OF_A_PAIR.items():
        if not (column := named[role] or _usual_column(free, usual, role)):
            raise _no_column_for(role, names, named)
        answers.append(column)
    chosen, rejected = answers
    if chosen == rejected:
        raise RowError(f"data.columns names {chosen!r} as both chosen and rejected. Name two columns.")
    if not (messages or prompt):
        messages = _usual_column(free, _MESSAGES, "messages")
        prompt = _usual_prompt(free)
    context = _usual_context(free, None if messages else prompt)
    return ColumnRoles(messages=messages, prompt=prompt, context=context, chosen=chosen, rejected=rejected)


def has_usual_names(names: Collection[str]) -> bool:
    """Tells whether at least two of `names` are common names for messages, a prompt or a completion."""
    return sum(name in _MESSAGES + _PROMPTS + _COMPLETIONS for name in names) > 1


def check_no_field_lost(row: tuple[str, ColumnRoles], other_row: tuple[str, ColumnRoles]) -> None:
    """Raises if `row` lacks the prompt or the label that `other_row` has. Each is a location and its columns.

    A file may mix shapes of rows, so a row that has lost a field could otherwise pass for another shape.
    """
    where, roles = row
    elsewhere, other = other_row
    lacking = None
    if roles.prompt and roles.prompt in other.context:
        lacking = other.prompt
    elif roles.prompt and not roles.label:
        lacking = other.label
    if lacking:
        raise RowError(f"field {lacking!r} is missing, which {elsewhere} has. Add it, or remove the row.").at(where)
