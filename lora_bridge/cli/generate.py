"""`lora-bridge generate`: answers a file of prompts, and writes a line of JSON for each."""

import argparse
import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lora_bridge.cli.answer_options import add_answer_arguments, make_answerer, open_with_recipe
from lora_bridge.console import log
from lora_bridge.distributed import launch_rank, launch_size
from lora_bridge.errors import UserError

if TYPE_CHECKING:
    from lora_bridge.data.examples import Question
    from lora_bridge.trainer.answering import Answerer

# Lines are written after this many full batches of the sampler, so that an interruption keeps most of the work.
_BATCHES_AT_ONCE = 8
_KEYS = {"prompt", "completion", "token_ids"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_answer_arguments(parser)
    parser.add_argument("--prompts", required=True, type=Path, metavar="FILE", help="JSONL, JSON, CSV, Parquet or .txt")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="the JSONL file to write")


def run(arguments: argparse.Namespace) -> int:
    from lora_bridge.data.questions import read_questions

    prompts, out = arguments.prompts.expanduser(), arguments.out.expanduser()
    if launch_rank() == 0:
        _check_out(out, prompts)
    with redirect_stdout(sys.stderr):  # --out may be /dev/stdout.
        adapter, recipe = open_with_recipe(arguments)
        questions = read_questions(prompts, recipe.data)

        from lora_bridge.engines.processes import join_processes

        answerer = make_answerer(arguments, adapter, recipe)
        with join_processes("transformers"):
            num_cut = _answer_all(answerer, questions, out, with_base=arguments.base)
        log(f"Wrote {len(questions):,} answers to {out}.")
        if num_cut:
            log(f"warning: {num_cut:,} of them are cut off at --max-new-tokens {arguments.max_new_tokens}.")
    return 0


def _answer_all(answerer: "Answerer", questions: "list[tuple[str, Question]]", out: Path, *, with_base: bool) -> int:
    """Writes a line for each question, in order, and returns how many of the adapter's answers are cut off."""
    prompts = [answerer.encode(question, where) for where, question in questions]
    answerer.load()
    size = _BATCHES_AT_ONCE * answerer.recipe.rollout.batch_size * launch_size()
    num_cut = 0
    for start in range(0, len(prompts), size):
        part = slice(start, start + size)
        lines = [{"prompt": _shown_prompt(question)} for _, question in questions[part]]
        for prefix in ("", "base_") if with_base else ("",):
            for line, completion in zip(lines, answerer.answer(prompts[part], start, base=bool(prefix)), strict=True):
                line[f"{prefix}completion"] = answerer.decode(completion.answer_ids.tolist())
                line[f"{prefix}token_ids"] = completion.token_ids.tolist()
                num_cut += completion.truncated and not prefix
        if launch_rank() == 0:
            _write(out, lines, "a" if start else "w")
    return num_cut


def _shown_prompt(question: "Question") -> Any:
    """Returns the text of a single question, or else the whole conversation."""
    conversation = question.conversation
    turns = conversation.messages[conversation.num_instructions() :]
    return turns[0]["content"] if len(turns) == 1 else conversation.messages


def _write(out: Path, lines: list[dict[str, Any]], mode: str) -> None:
    try:
        with out.open(mode, encoding="utf-8") as file:
            file.writelines(json.dumps(line, ensure_ascii=False, default=str) + "\n" for line in lines)
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error}") from None


def _check_out(out: Path, prompts: Path) -> None:
    """Refuses a file that cannot be written, or that holds anything but this command's earlier answers."""
    try:
        if out.is_dir():
            raise UserError(f"--out {out} is a folder. Name a file, such as {out / 'answers.jsonl'}.")
        if (
            out.is_file()
            and out.stat().st_size
            and (not _holds_answers(out) or (prompts.exists() and out.samefile(prompts)))
        ):
            raise UserError(f"{out} would be overwritten. Name a new file with --out.")
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error}") from None
    if not os.access(out if out.exists() else out.parent, os.W_OK):
        raise UserError(f"Cannot write {out}. Check its permissions.")


def _holds_answers(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            line = json.loads(file.readline(1 << 26))
        except (ValueError, RecursionError):
            return False
    return isinstance(line, dict) and {key.removeprefix("base_") for key in line} == _KEYS
