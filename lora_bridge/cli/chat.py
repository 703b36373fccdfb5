"""`lora-bridge chat`: a conversation with an adapter. Answers go to standard output, and all else to standard error."""

import argparse
import io
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from typing import TYPE_CHECKING, TextIO

from lora_bridge.cli.answer_options import add_answer_arguments, make_answerer, open_with_recipe
from lora_bridge.console import log
from lora_bridge.distributed import launch_size
from lora_bridge.errors import UserError
from lora_bridge.terminal import show

if TYPE_CHECKING:
    from lora_bridge.trainer.answering import Answerer

_HELP = "/reset forgets the conversation, Ctrl-C stops an answer, and /exit or Ctrl-D leaves."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_answer_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    if launch_size() > 1:
        raise UserError("chat runs in one process. Start it without torchrun.")
    with redirect_stdout(sys.stderr):
        answerer = make_answerer(arguments, *open_with_recipe(arguments))
        answerer.load()
        is_interactive = sys.stdin.isatty()
        if is_interactive:
            log(_HELP)
    chat = _Chat(answerer, sys.stdout, with_base=arguments.base)
    for message in _typed_lines() if is_interactive else _piped_lines():
        if message in ("/exit", "/quit"):
            break
        if message == "/reset":
            chat.reset()
        elif message:
            try:
                with redirect_stdout(sys.stderr):
                    chat.reply(message)
            except BrokenPipeError:  # The reader has seen enough, as `head` does.
                with suppress(BrokenPipeError):
                    sys.stdout.close()
                break
            except (UserError, KeyboardInterrupt) as error:
                if not is_interactive:
                    raise
                show(f"\n{str(error) or 'Stopped.'} That message is forgotten. {_HELP}", file=sys.stderr)
    return 0


class _Chat:
    """Keeps one conversation for the adapter and, if it is shown, another for the base, each with its own answers."""

    def __init__(self, answerer: "Answerer", out: TextIO, *, with_base: bool) -> None:
        self._answerer = answerer
        self._out = out
        self._speakers = ("base", "adapter") if with_base else ("adapter",)
        self._num_replies = 0
        self.reset()

    def reset(self) -> None:
        self._histories: dict[str, list[dict[str, str]]] = {speaker: [] for speaker in self._speakers}

    def reply(self, message: str) -> None:
        asked = {"role": "user", "content": message}
        histories = {speaker: self._answered(speaker, [*past, asked]) for speaker, past in self._histories.items()}
        self._num_replies += 1
        if self._answerer.has_chat_template:  # Without one, a model takes only single prompts.
            self._histories = histories

    def _answered(self, speaker: str, messages: list[dict[str, str]]) -> list[dict[str, str]]:
        """Streams the speaker's answer, and returns `messages` with it. They keep no reasoning, as in a served chat."""
        from lora_bridge.data.questions import question_of
        from lora_bridge.rewards.answer import Answer

        answerer = self._answerer
        prompt = answerer.encode(question_of(messages, answerer.recipe.data), "The conversation")
        if len(self._speakers) > 1:
            self._write(f"{speaker}: ")
        completion = answerer.stream(prompt, self._num_replies, self._write, base=speaker == "base")
        self._write("\n")
        if completion.truncated:
            log("(Cut off at --max-new-tokens.)")
        answer = Answer(answerer.decode(prompt.tolist()), answerer.decode(completion.answer_ids.tolist()))
        return [*messages, {"role": "assistant", "content": answer.response}]

    def _write(self, text: str) -> None:
        show(text, file=self._out, end="")


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` line editing and a history)
    with suppress(EOFError):
        while True:
            yield input("> ").strip()
    show("")


def _piped_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict")
    try:
        yield from map(str.strip, sys.stdin)
    except UnicodeError:
        raise UserError(
            "Standard input is not UTF-8. Convert it, or give the file to `lora-bridge generate`."
        ) from None
