"""Interprets a preference row as two conversations that share a prompt, or as two plain texts that share a start."""

from dataclasses import replace
from typing import Any

from lora_bridge.data.cells import as_text, is_filled
from lora_bridge.data.columns import PROMPT_COLUMNS, ColumnRoles, cell
from lora_bridge.data.examples import build_conversation, column_as_turns
from lora_bridge.data.messages import Conversation, holds_messages
from lora_bridge.data.refusals import refuse_media
from lora_bridge.data.rows import RowError
from lora_bridge.recipe.schema import DataSection

# The chosen side, and then the rejected one.
Sides = list[Conversation] | list[str]


def parse_preference(values: dict[str, Any], roles: ColumnRoles, section: DataSection) -> Sides:
    """Returns a row's two sides, whole. In conversations, only what follows the shared prompt is supervised."""
    assert roles.chosen
    assert roles.rejected
    if not (section.columns.chosen and section.columns.rejected):
        refuse_media(values, roles)
    columns = [roles.chosen, roles.rejected]
    answers = [column_as_turns(values, column, "assistant") for column in columns]
    whole = [column for column, answer in zip(columns, answers, strict=True) if not _starts_with_answer(answer)]
    has_prompt = roles.messages or roles.prompt
    if not (whole or has_prompt):
        return _plain_texts(values, columns)

    if whole and not _continues_prompt(values, roles, answers):
        own = {name: build_conversation(values, _only(roles, name), section, has_reward=False) for name in whole}
        prompt = _without_last_turn(own[whole[0]])
        sides = [own.get(column) or _joined(prompt, answer) for column, answer in zip(columns, answers, strict=True)]
    else:
        prompt = _given_prompt(values, roles, section, answers[0])
        sides = [_joined(prompt, answer) for answer in answers]
    _supervise_after_prompt(sides, columns)
    return sides


def _said(conversation: Conversation) -> list[tuple[Any, ...]]:
    """Returns what counts when messages are compared. Two copies may differ in an id, or in the space around a text."""
    return [
        (message["role"], message["content"].strip(), message.get("reasoning_content"), message.get("tool_calls"))
        for message in conversation.messages
    ]


def _starts_with_answer(conversation: Conversation) -> bool:
    return conversation.messages[0]["role"] == "assistant"


def _only(roles: ColumnRoles, column: str) -> ColumnRoles:
    """Returns the roles that read `column` as a whole conversation, with the row's context."""
    return ColumnRoles(messages=column, context=roles.context)


def _plain_texts(values: dict[str, Any], columns: list[str]) -> list[str]:
    """Reads TRL's implicit prompt as text: the start that the two sides share."""
    if empty := next((name for name in PROMPT_COLUMNS if name in values and not is_filled(values.get(name))), None):
        raise RowError(f"field {empty!r} is empty. Fill it, or remove the row.")
    if not any(holds_messages(cell(values, column)) for column in columns):
        chosen, rejected = (as_text(cell(values, column), column) for column in columns)
        if chosen[:1] == rejected[:1]:
            return [chosen, rejected]
    raise RowError(
        f"no field holds the prompt, and {columns[0]!r} and {columns[1]!r} do not start with one. "
        "Add a field 'prompt', or name yours in data.columns.prompt."
    )


def _continues_prompt(values: dict[str, Any], roles: ColumnRoles, answers: list[Conversation]) -> bool:
    """Tells whether a column has messages that come before two sides which have a prompt of their own.

    Most such columns repeat what the sides hold, as UltraFeedback's do. One that is neither a repeat nor a beginning
    is left unread, so that the summary names it.
    """
    known = [message for answer in answers for message in _said(answer)]
    continues = False
    for column in filter(None, (roles.prompt, roles.messages)):
        unread = dict(values)
        repeats = [message in known for message in _said(column_as_turns(unread, column, "user"))]
        if all(repeats):
            cell(values, column)  # This counts it as used.
        elif holds_messages(cell(unread, column)) and not any(repeats):
            continues = True
    return continues


def _given_prompt(
    values: dict[str, Any], roles: ColumnRoles, section: DataSection, chosen: Conversation
) -> Conversation:
    """Reads the prompt from its own column. A conversation there may already end with the chosen answer."""
    if roles.messages:
        roles = _only(roles, roles.messages)
    prompt = build_conversation(values, roles, section, has_reward=False)
    return _without_last_turn(prompt) if _said(prompt)[-len(chosen.messages) :] == _said(chosen) else prompt


def _without_last_turn(conversation: Conversation) -> Conversation:
    """Returns the conversation up to its last message from the user."""
    asked = [index for index, message in enumerate(conversation.messages) if message["role"] == "user"]
    end = asked[-1] + 1 if asked else 0
    return replace(conversation, messages=conversation.messages[:end], trained=conversation.trained[:end])


def _joined(prompt: Conversation, answer: Conversation) -> Conversation:
    return replace(
        prompt,
        messages=prompt.messages + answer.messages,
        trained=prompt.trained + answer.trained,
        unused_keys=prompt.unused_keys + answer.unused_keys,
    )


def _supervise_after_prompt(sides: list[Conversation], columns: list[str]) -> None:
    """Takes the messages that the sides share out of the loss. Each side must go on from them with an answer."""
    chosen, rejected = map(_said, sides)
    most = min(len(chosen), len(rejected)) - 1
    shared = next((index for index in range(most) if chosen[index] != rejected[index]), most)
    for side, column in zip(sides, columns, strict=True):
        if not any(message["role"] == "assistant" for message in side.messages[shared:]):
            raise RowError(f"field {column!r} has no answer from the assistant. Add one, or remove the row.")
    if not shared or any(side.messages[shared]["role"] != "assistant" for side in sides):
        raise RowError(
            f"fields {columns[0]!r} and {columns[1]!r} do not answer the same prompt: message {shared + 1} must be "
            "the same in both, or the assistant's in both. Fix it, or remove the row."
        )
    for side in sides:
        side.trained[:shared] = [False] * shared
