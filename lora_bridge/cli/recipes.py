"""Implements `lora-bridge recipes`, which lists each shipped recipe with the first comment in its file."""

import argparse
from pathlib import Path

from lora_bridge.recipe import shipped_recipes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "To see one in full: lora-bridge train --recipe NAME --show"


def run(arguments: argparse.Namespace) -> int:
    recipes = shipped_recipes()
    width = max(map(len, recipes), default=0)
    for name, path in recipes.items():
        print(f"{name:<{width}}  {_first_comment(path)}".rstrip())
    return 0


def _first_comment(path: Path) -> str:
    lines = path.read_text(encoding="utf-8").splitlines()
    return next((line.lstrip("# ") for line in lines if line.startswith("#")), "")
