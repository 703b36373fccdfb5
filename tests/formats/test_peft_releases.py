"""Real PEFT releases write the adapters, and we must give the logits that they gave."""

import os
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

from lora_bridge import UserError, load_adapter, save_adapter
from lora_bridge.formats.files import read_files
from lora_bridge.formats.verification import verify_adapter
from lora_bridge.models.adapted import find_sites
from tests.formats.adapters import SHAPES, base, edited, logits, read, write
from tests.formats.write_with_peft import OPTIONS, write_all
from tests.support.packages import installed

OLDER = ("0.18.1", "0.19.0")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder, root = tmp_path_factory.mktemp("peft"), Path(__file__).parents[2]
    paths = {version: installed("peft", f"--no-deps peft=={version}", timeout=300) for version in OLDER}
    writers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.formats.write_with_peft", folder / version],
            env=os.environ | {"PYTHONPATH": str(paths[version]), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"},
            cwd=root,
        )
        for version in OLDER
    ]
    write_all(folder / peft.__version__)
    assert [writer.wait(600) for writer in writers] == [0, 0]
    return folder


def assert_gives_its_logits(model, folder):
    torch.testing.assert_close(logits(model), load_file(folder / "logits.safetensors")["logits"], atol=1e-5, rtol=0)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("version", [*OLDER, peft.__version__])
def test_we_give_the_logits_of_the_release_that_wrote_it(written, version, shape):
    for name in OPTIONS:
        folder = written / version / shape / name
        assert read(folder)[1]["peft_version"] == version
        model = load_adapter(base(shape), folder)
        assert (logits(model) - logits(base(shape))).abs().max() > 1e-2
        assert_gives_its_logits(model, folder)


@pytest.mark.parametrize("shape", ["gpt_oss", "qwen3_moe_square"])
def test_a_release_too_old_to_record_its_version_is_read_as_0_18(written, shape, tmp_path):
    folder = written / "0.18.1" / shape / "down"
    with edited(write(tmp_path, *read(folder))) as (_, config):
        del config["peft_version"]
    assert_gives_its_logits(load_adapter(base(shape), tmp_path), folder)


@pytest.mark.parametrize("version", ["0.18.2.dev0@abc", "0.19.1.dev0@UNKNOWN", "nightly"])
def test_square_experts_from_between_releases_are_refused(written, version, tmp_path):
    with edited(write(tmp_path, *read(written / "0.19.0" / "gpt_oss" / "down"))) as (_, config):
        config["peft_version"] = version
    with pytest.raises(UserError, match="peft_version"):
        load_adapter(base("gpt_oss"), tmp_path)


def test_an_old_square_adapter_misleads_todays_peft_until_we_convert_it(written, tmp_path):
    folder, model = written / "0.19.0" / "gpt_oss" / "down", base("gpt_oss")
    with pytest.raises(AssertionError):
        assert_gives_its_logits(peft.PeftModel.from_pretrained(base("gpt_oss"), folder), folder)
    for consumer in ("peft", "vllm"):
        (problem,) = verify_adapter(read_files(folder), consumer, find_sites(model).projections, model.config).problems
        assert "packed in another way" in problem
    save_adapter(load_adapter(model, folder), tmp_path)
    assert_gives_its_logits(peft.PeftModel.from_pretrained(base("gpt_oss"), tmp_path), folder)
