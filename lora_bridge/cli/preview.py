"""`lora-bridge preview`: shows a recipe's rows as the model will see them. It loads the tokenizer, and no weights."""

import argparse
import json
import sys
from contextlib import redirect_stdout

from rich.console import Console
from rich.text import Text

from lora_bridge.data.check import check_data
from lora_bridge.data.mixture import load_data
from lora_bridge.data.preview import Piece, describe_lengths, first_rows, pieces_of
from lora_bridge.errors import UserError
from lora_bridge.recipe import load_recipe
from lora_bridge.tasks import check_task_settings, task_of
from lora_bridge.terminal import printable, show
from lora_bridge.trainer.schedule import Schedule

_DEFAULT_ROWS = 4
# Rows hardly ever have these, so they mark the spans where there is no colour.
_OPEN, _CLOSE = "⟦", "⟧"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--recipe", required=True, metavar="NAME|FILE", help="a shipped recipe or a YAML file")
    rows_help = f"how many rows to show, from the start of each source (default: {_DEFAULT_ROWS}, or all with --json)"
    parser.add_argument("--rows", type=int, metavar="N", help=rows_help)
    parser.add_argument("--json", action="store_true", help='print {"text", "supervised"} for each row')
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as data.path=mine.jsonl")


def run(arguments: argparse.Namespace) -> int:
    if arguments.rows is not None and arguments.rows < 0:
        raise UserError(f"--rows is {arguments.rows}. Give the number of rows to show, or 0 for the counts alone.")
    recipe = load_recipe(arguments.recipe, arguments.overrides)
    row_type = task_of(recipe).row_type(recipe)
    with redirect_stdout(sys.stderr):  # Warnings must not get between the lines of JSON.
        check_task_settings(recipe)
        check_data(recipe.data, row_type)

        from lora_bridge.trainer.building import load_tokenizer

        tokenizer, stop_token_ids = load_tokenizer(recipe)
        data = load_data(row_type, recipe.data, tokenizer, stop_token_ids)
    schedule = Schedule(recipe.train, data.train.rows_per_epoch)

    default = len(data.train) if arguments.json else max(_DEFAULT_ROWS, len(data.train.splits))
    console = Console(soft_wrap=True)
    for heading, row in first_rows(data.train, default if arguments.rows is None else arguments.rows):
        for sample in row_type.as_samples(row):
            pieces = pieces_of(sample, tokenizer)
            if arguments.json:
                console.out(_as_json(pieces), highlight=False)
            else:
                counts = f"{len(sample):,} tokens, {sample.num_supervised:,} supervised"
                console.print(Text(printable(f"--- {heading}: {counts}"), style="bold"), _marked(pieces), sep="\n")
                console.print()

    legend = f"{_OPEN}These spans{_CLOSE} are learnt." if row_type.is_supervised else "The model answers these prompts."
    lines = [data.summary(), describe_lengths(data.train, row_type), schedule.summary()]
    if arguments.json:
        show("\n".join(lines), file=sys.stderr)
    else:
        show("\n".join([legend, "", *lines]))
    return 0


def _as_json(pieces: list[Piece]) -> str:
    text = "".join(piece.text for piece in pieces)
    return json.dumps({"text": text, "supervised": [piece.text for piece in pieces if piece.is_supervised]})


def _marked(pieces: list[Piece]) -> Text:
    marked = Text()
    for text, is_supervised in pieces:
        if is_supervised:
            marked.append(f"{_OPEN}{printable(text)}{_CLOSE}", style="bold green")
        else:
            marked.append(printable(text))
    return marked
