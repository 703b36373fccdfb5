"""Interprets a row's columns as a conversation or text to train on, or as a prompt with its label."""

import json
import re
from typing import Any, NamedTuple

from lora_bridge.data.background import add_context, add_history
from lora_bridge.data.cells import Cells, as_flag, as_structure, as_text, is_filled
from lora_bridge.data.columns import LABELS, PROMPT_COLUMNS, ColumnRoles, cell, usual_completion
from lora_bridge.data.messages import INSTRUCTION_ROLES, Conversation, as_conversation, holds_messages, spells_messages
from lora_bridge.data.refusals import refuse_unlearnable
from lora_bridge.data.rows import RowError
from lora_bridge.data.tools import read_tools
from lora_bridge.recipe.schema import DataSection

_GSM8K_ANSWER = re.compile(r"(?:^|\s)#### *(\S.*)\Z")


class Question(NamedTuple):
    """Holds a conversation that awaits an answer, with the label and the other columns that a reward may read."""

    conversation: Conversation
    label: str | None
    fields: dict[str, Any]
    drops_answer: bool  # The row closed with an answer that is not its label.
    prompt_column: dict[str, Any]  # The column that the conversation came from, by its plain name.
    own_names: dict[str, str]  # The file's spelling of each column whose plain name differs from it.
    is_text: bool  # That column holds one message as text.


def column_as_turns(values: dict[str, Any], column: str, role: str) -> Conversation:
    """Reads a column that holds either a list of messages or the text of one message from `role`."""
    value = cell(values, column)
    if holds_messages(value):
        return as_conversation(value, column)
    text = as_text(value, column)
    return Conversation([{"role": role, "content": text}], [role == "assistant" and bool(text.strip())])


def _add_system_prompt(conversation: Conversation, values: dict[str, Any], default: str | None) -> None:
    """Gives the row's system prompt, or else the recipe's, to a conversation that has no instructions of its own."""
    if any(message["role"] in INSTRUCTION_ROLES for message in conversation.messages):
        return
    names = [name for name in ("system", "system_prompt") if name in values]
    texts = (as_text(values[name], name) for name in names if is_filled(values.get(name)))
    if system := next(filter(str.strip, texts), default):
        conversation.insert(0, Conversation([{"role": "system", "content": system}], [False]))


def _template_variables(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the variables that a row sets for the template: TRL's `chat_template_kwargs`, and two common columns."""
    variables = {}
    if is_filled(values.get("reasoning_effort")):
        variables["reasoning_effort"] = values["reasoning_effort"]
    if "enable_thinking" in values and as_flag(values.get("enable_thinking")) is not None:
        variables["enable_thinking"] = as_flag(values["enable_thinking"])
    if "chat_template_kwargs" in values:
        given = as_structure(values["chat_template_kwargs"], "chat_template_kwargs") or {}
        if not isinstance(given, dict):
            raise RowError("field 'chat_template_kwargs' must be an object, such as {\"enable_thinking\": false}.")
        variables |= {name: value for name, value in given.items() if value is not None}
    return variables


def build_conversation(
    values: dict[str, Any], roles: ColumnRoles, section: DataSection, *, has_reward: bool
) -> Conversation:
    """Assembles a row's messages, or its prompt and completion, with all that goes with them."""
    if roles.prompt:
        conversation = column_as_turns(values, roles.prompt, "user")
        conversation.trained = [False] * len(conversation.messages)
    else:
        assert roles.messages
        conversation = as_conversation(cell(values, roles.messages), roles.messages)
    add_context(conversation, values, roles, has_reward=has_reward)
    if roles.prompt and len(conversation.messages) == 1 and not conversation.messages[0]["content"].strip():
        raise RowError(f"field {roles.prompt!r} is empty. Fill it, or remove the row.")
    add_history(conversation, values, roles)
    if roles.prompt and roles.completion:
        conversation.insert(len(conversation.messages), column_as_turns(values, roles.completion, "assistant"))
    _add_system_prompt(conversation, values, section.system_prompt)
    conversation.tools = read_tools(values)
    conversation.variables = _template_variables(values)
    return conversation


def parse_sft_example(values: dict[str, Any], roles: ColumnRoles, section: DataSection) -> Conversation | str:
    """Returns the conversation or the plain text that a row gives to train on."""
    refuse_unlearnable(values, roles, section.columns)
    if roles.text:
        return as_text(cell(values, roles.text), roles.text)
    conversation = build_conversation(values, roles, section, has_reward=False)
    if roles.messages:
        _add_answer(conversation, values, roles)
    return conversation


def _add_answer(conversation: Conversation, values: dict[str, Any], roles: ColumnRoles) -> None:
    """Appends the row's completion, if it has one, to a conversation that does not end with the assistant."""
    if conversation.messages[-1]["role"] == "assistant":
        if roles.completion:
            raise RowError(f"field {roles.messages!r} already ends with an answer. Unset data.columns.completion.")
        return
    filled = [name for name, value in values.items() if value is not None and name != roles.messages]
    if column := roles.completion or usual_completion(filled):
        conversation.insert(len(conversation.messages), column_as_turns(values, column, "assistant"))


def _as_label(value: Any, field: str) -> str | None:
    """Converts a column's value to the text that rewards compare with, or to None if it is empty."""
    if (isinstance(value, list) or (isinstance(value, str) and spells_messages(value))) and holds_messages(value):
        value = as_conversation(value, field).messages[-1]["content"]
    elif isinstance(value, list) and len(value) == 1 and not isinstance(value[0], list | dict):
        value = value[0]
    if value is None or value != value:
        return None
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    text = as_text(value, field).strip()
    final = _GSM8K_ANSWER.search(text.rpartition("\n")[2])
    return (final.group(1) if final else text) or None


def _check_label_not_lost(
    conversation: Conversation, values: dict[str, Any], roles: ColumnRoles, label: str | None
) -> None:
    """Raises if a column that would be preferred as the label is empty, so that no other answer passes for it.

    In a table of mixed shapes, which shows in an empty prompt column, the empty label may belong to another shape.
    Such a row is only counted, unless it would go without a label or be graded on its worked solution.
    """
    empty = [name for name in values if not is_filled(values.get(name))]
    preferred = LABELS[: LABELS.index(roles.label)] if roles.label else LABELS
    if lost := next((name for name in preferred if name in empty), None):
        is_mixed = any(name in PROMPT_COLUMNS for name in empty)
        if not is_mixed or label is None or roles.label == "solution":
            raise RowError(f"field {lost!r} is empty. Give the label, or remove the row.")
        source = roles.label or roles.messages or roles.prompt
        conversation.guesses.append(f"take their label from {source!r} since {lost!r} is empty")


def parse_question(values: dict[str, Any], roles: ColumnRoles, section: DataSection) -> Question:
    """Returns a row's prompt and label. A closing assistant message is removed, and is the label if no column is."""
    conversation = build_conversation(values, roles, section, has_reward=True)
    answer = None
    if conversation.messages[-1]["role"] == "assistant":
        conversation.trained.pop()
        answer = conversation.messages.pop()
    label = answer_label = _as_label(answer["content"], "content") if answer else None
    asked = [message["content"] for message in conversation.messages if message["role"] == "user"]
    if not asked:
        raise RowError(f"field {roles.messages or roles.prompt!r} has no user message. Add one.")
    if roles.label:
        value = cell(values, roles.label)
        if roles.label == "reward_model":
            value = cell({"reward_model": as_structure(value, "reward_model")}, "reward_model.ground_truth")
        label = _as_label(value, roles.label)
        if label is None and roles.label != "reward_model":  # verl leaves it out where a model gives the reward.
            raise RowError(f"field {roles.label!r} is empty. Give the label, or remove the row.")
    if not (section.columns.label or section.columns.completion):
        _check_label_not_lost(conversation, values, roles, label)
    drops_answer = answer is not None and (answer_label not in (None, label) or len(answer) > 2)
    fields = {name: value for name, value in values.items() if name not in (roles.messages, roles.prompt)}
    prompt_column = {name: value for name, value in values.items() if name not in fields}
    spellings = zip(values, values.own_names, strict=True) if isinstance(values, Cells) else ()
    own_names = {plain: own for plain, own in spellings if plain != own}
    is_text = roles.prompt is not None and not holds_messages(cell(values, roles.prompt))
    return Question(
        conversation, label, {**fields, "prompt": asked[-1]}, drops_answer, prompt_column, own_names, is_text
    )
