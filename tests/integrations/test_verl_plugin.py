"""verl imports our entry point in all its processes. These tests give it a few lines in place of verl."""

import subprocess
import sys
import tomllib

from tests.support.ranks import ROOT

PLUGIN = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["verl.plugins"]["lora_bridge"]
FACTORY = "def get_peft_cls(model_config, bridge, provider, dtype=None):\n    return 'theirs'\n"
CALL = """
from types import SimpleNamespace
from verl.workers.config.megatron_peft import get_peft_cls
try:
    print(get_peft_cls(SimpleNamespace(lora={"type": %r, "rank": 0}), 1, 1))
except ValueError as error:
    print(error)
"""


def run(folder, script, factory=FACTORY):
    package = folder / "verl" / "workers" / "config"
    package.mkdir(parents=True)
    (folder / "verl" / "__init__.py").touch()
    (package / "megatron_peft.py").write_text(factory)
    script = f"import sys; sys.path.insert(0, {str(folder)!r})\n{script}"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def test_another_type_is_left_alone_and_nothing_heavy_is_imported(tmp_path):
    heavy = "print({'torch', 'transformers', 'megatron'} & set(sys.modules))"
    assert run(tmp_path, f"import {PLUGIN}{CALL % 'lora'}{heavy}") == "theirs\nset()\n"


def test_our_type_reaches_us(tmp_path):
    assert "needs a rank" in run(tmp_path, f"import {PLUGIN}{CALL % 'lora_bridge'}")


def test_it_may_load_after_the_module_that_it_hooks(tmp_path):
    script = f"import verl.workers.config.megatron_peft, {PLUGIN}{CALL % 'lora_bridge'}"
    assert "needs a rank" in run(tmp_path, script)


def test_a_changed_hook_is_named_and_stops_no_other_run(tmp_path):
    output = run(tmp_path, f"import {PLUGIN}{CALL % 'lora'}", FACTORY.replace("model_config", "settings"))
    assert output.startswith("theirs\n")
    assert "get_peft_cls, which has moved or changed" in output
