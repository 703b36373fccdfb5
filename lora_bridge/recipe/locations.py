"""Finds recipe files, and resolves the paths that are written inside them."""

import glob
import os
import re
from pathlib import Path

from lora_bridge.errors import UserError, did_you_mean

# The keys that name something to read. Besides a path, some take a Hub name or generated:NAME.
INPUT_PATH_KEYS = (
    *("model.path", "data.path", "data.eval_path", "data.chat_template"),
    *("lora.init_from", "distill.teacher"),
)
# The keys that name Python code.
CODE_KEYS = ("grpo.reward", "grpo.tools", "grpo.environment")

_PACKAGED = Path(__file__).resolve().parent / "shipped"
_SHIPPED_FOLDER = _PACKAGED if _PACKAGED.is_dir() else _PACKAGED.parents[2] / "recipes"


def shipped_recipes() -> dict[str, Path]:
    """Returns the file of each recipe that comes with the package, by name."""
    return dict(sorted((path.stem, path) for path in _SHIPPED_FOLDER.glob("*.yaml")))


def is_shipped_folder(folder: Path | None) -> bool:
    return folder is not None and folder.resolve() == _SHIPPED_FOLDER.resolve()


def find_recipe(name_or_file: str, folder: Path | None = None) -> Path:
    """Returns the shipped recipe with exactly this name, or else the file at this path.

    `folder` is where the recipe that extends it lies, if there is one.
    """
    shipped = shipped_recipes()
    if name_or_file in shipped:
        return shipped[name_or_file]
    path = resolve_input(name_or_file, folder)
    if os.path.isdir(path):
        raise UserError(f"{path} is a folder. Name a recipe file, such as {os.path.join(path, 'recipe.yaml')}.")
    if os.path.exists(path):
        return Path(path)
    parent = os.path.dirname(name_or_file)
    nearby = glob.glob(os.path.join(glob.escape(parent), "*.y*ml"), root_dir=folder) if "\0" not in parent else []
    raise UserError(
        f"{name_or_file!r} is neither a shipped recipe nor a file.{did_you_mean(name_or_file, [*shipped, *nearby])} "
        "`lora-bridge recipes` lists the shipped ones."
    )


def absolute(path: str, folder: Path | None = None) -> str:
    """Returns `path` as an absolute path, with `~` expanded, starting from `folder` or the working directory."""
    joined = Path(folder or "", os.path.expanduser(path)).absolute()
    # Dropping "link/.." from the text would name another folder than the system does.
    return os.path.realpath(joined) if ".." in joined.parts else str(joined)


def resolve_input(text: str, folder: Path | None) -> str:
    """Makes `text` absolute if it names, or as a glob matches, something in `folder` or the working directory.

    Text that starts with `~`, `./` or `../` is always a path. Anything else stays as it is, since it may be a Hub name.
    """
    if not text.strip() or "\0" in text or re.match(r"generated:|\w+://", text):
        return text
    bases = [base for base in (folder, Path.cwd()) if base]
    found = [absolute(text, base) for base in bases if os.path.exists(base / os.path.expanduser(text))]
    if not found and glob.escape(text) != text:
        matching = [base for base in bases if any(glob.iglob(text, root_dir=base, recursive=True))]
        found = [os.path.normpath(os.path.join(glob.escape(os.path.realpath(base)), text)) for base in matching]
    if len(set(map(os.path.realpath, found))) > 1:
        raise UserError(f"{text!r} could be {found[0]} or {found[1]}. Write the one that you mean in full.")
    if found:
        return found[0]
    return absolute(text, folder) if text.startswith(("~", "./", "../")) else text


def resolve_code(spec: str | dict[str, float], folder: Path | None) -> str | dict[str, float]:
    """Returns `spec` with the file in each `file.py` or `file.py:name` resolved as `resolve_input` does."""

    def resolve(name: str) -> str:
        if name.endswith(".py"):
            return resolve_input(name, folder)
        file, _, function = name.rpartition(":")
        return f"{resolve_input(file, folder)}:{function}" if file.endswith(".py") else name

    return resolve(spec) if isinstance(spec, str) else {resolve(name): weight for name, weight in spec.items()}
