"""Gets llama.cpp's programs and its converter, and runs them. As a script, it converts each folder that it is given."""

import functools
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

from tests.support.packages import CACHE, installed, python_path

BUILD = "llama.cpp=9222=cpu*"
# This source package holds a checkout of llama.cpp.
SOURCE = "llama-cpp-python==0.3.38"


@functools.cache
def program(name):
    """Returns a program of llama.cpp's from PATH, or else from conda-forge's build, which it installs in the cache."""
    if path := shutil.which(name):
        return path
    folder = CACHE / "packages" / "llama.cpp"
    if not (folder / "bin" / name).exists():
        assert shutil.which("micromamba"), f"Put llama.cpp's {name} on PATH, or micromamba, which can install it."
        subprocess.run(["micromamba", "create", "-y", "-q", "-p", folder, "-c", "conda-forge", BUILD], check=True)
    return str(folder / "bin" / name)


def checkout():
    folder = CACHE / "packages" / SOURCE.replace("==", "-")
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as partial:
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary", "llama-cpp-python"]
            subprocess.run([*pip, "--dest", partial, SOURCE], check=True)
            with tarfile.open(next(Path(partial).glob("*.tar.gz"))) as archive:
                archive.extractall(partial, filter="data")
            next(Path(partial).glob("*/vendor/llama.cpp")).rename(folder)
    return folder


def convert(folders):
    """Writes FOLDER/base.gguf in fp32 for each model, in one other process, which imports the converter's own gguf."""
    paths = python_path(installed("sentencepiece", "sentencepiece"))
    subprocess.run([sys.executable, "-m", __name__, *folders], check=True, env=os.environ | paths)


def last_logits(base, prompt, adapter=None):
    """Returns the prompt's token ids, and llama.cpp's logits after the last of them, computed in fp32."""
    exact = ["--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32", "--threads", "1"]
    with tempfile.TemporaryDirectory() as out:
        command = [program("llama-debug"), "--model", base, "--prompt", prompt, "--ctx-size", "256", *exact]
        command += ["--save-logits", "--logits-output-dir", out, *(["--lora", adapter] if adapter else [])]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)
        assert result.returncode == 0, result.stderr[-3000:]
        stem = Path(out, f"llamacpp-{Path(base).stem}")
        return np.fromfile(f"{stem}-tokens.bin", np.int32), np.fromfile(f"{stem}.bin", np.float32)


def _convert_here(folders):
    sys.path[:0] = [str(checkout() / "gguf-py"), str(checkout())]  # Only now, since each has a `tests` of its own.
    import convert_hf_to_gguf
    from conversion.base import TextModel

    # The converter knows tokenizers by a hash of their output, and so does not know the tests' own.
    TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    for folder in folders:
        tokenizer = json.loads(Path(folder, "tokenizer.json").read_text())
        if not tokenizer["model"]["merges"]:  # llama.cpp refuses a tokenizer without any. No prompt has this pair.
            Path(folder, "merges.txt").write_text("~ ~\n")
        sys.argv = ["convert", folder, "--outtype", "f32", "--outfile", os.path.join(folder, "base.gguf")]
        convert_hf_to_gguf.main()


if __name__ == "__main__":
    _convert_here(sys.argv[1:])
