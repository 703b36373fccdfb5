"""`lora-bridge doctor`, in processes of its own, since it may enable the CPU runtime."""

import json
import os
import subprocess
import sys

from tests.support.ranks import ROOT

_WITHOUT_OPTIONAL_PACKAGES = "sys.modules.update(dict.fromkeys(['megatron', 'peft', 'triton', 'trl']))"


def _doctor(*flags, before="pass"):
    code = f"import sys\n{before}\nfrom lora_bridge.cli import main\nsys.exit(main(['doctor', *sys.argv[1:]]))"
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", code, *flags]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, done.stdout


def test_with_the_cpu_stack_it_checks_te_and_says_how():
    status, output = _doctor()
    assert status == 0
    assert "checked on the CPU runtime" in output
    assert "_GroupedLinear.forward(ctx, inp, " in output
    assert "activation_dtype" in output
    assert output.count("auto    takes torch") == output.count("te      passed") == 3
    assert "paged attention               unusable: Triton" in output
    assert output.endswith("Fallbacks in force\n  none\n")


def test_without_optional_packages_it_reports_a_backend_that_miscomputes():
    sabotage = (
        "from lora_bridge.ops import backends\n"
        "backends.torch_gemm = lambda *operands: 2 * backends.loop_gemm(*operands)"
    )
    status, output = _doctor(before=f"{_WITHOUT_OPTIONAL_PACKAGES}\n{sabotage}")
    assert status == 1
    assert "no CPU runtime" in output
    assert output.count("auto    takes loop") == output.count("torch   wrong: its output differs") == 3
    assert output.count("te      unusable: Transformer Engine") == 3


def test_json_survives_a_te_that_prints_and_fails_to_import(tmp_path):
    (tmp_path / "transformer_engine").mkdir()
    (tmp_path / "transformer_engine" / "__init__.py").write_text("print('banner'); raise OSError('no libcudnn.so.9')")
    status, output = _doctor("--json", before=f"sys.path.insert(0, {str(tmp_path)!r})")
    report = json.loads(output)
    assert status == 0
    assert report["format_version"] == 1
    assert report["versions"]["torch"]
    assert not report["cpu_runtime"]["enabled"]
    assert "fails to import (OSError: no libcudnn.so.9)" in report["transformer_engine"]["problem"]
    found = report["backends"]["bfloat16"]
    results = {name: check["result"] for name, check in found["self_checks"].items()}
    assert found["auto"] == "torch"
    assert results.items() >= {"torch": "passed", "te": "unusable", "loop": "passed"}.items()
