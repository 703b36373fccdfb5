"""Run with some release of PEFT on the path: writes its adapters, and the logits that it gives with each."""

import sys
from pathlib import Path

import peft
import torch
from safetensors.torch import save_file

from tests.formats.adapters import SHAPES, base, logits

BOTH = ["experts.gate_up_proj", "experts.down_proj"]
OPTIONS = {
    "both": {"target_parameters": BOTH, "target_modules": ["q_proj", "o_proj"]},
    "gate_up": {"target_parameters": BOTH[:1], "target_modules": []},
    "down": {"target_parameters": BOTH[1:], "target_modules": []},
    "patterns": {"target_parameters": BOTH, "target_modules": ["v_proj"], "use_rslora": True}
    | {"rank_pattern": {"down_proj": 2}, "alpha_pattern": {r"layers\.1\..*gate_up_proj": 2}},
}


def write_all(folder):
    for shape in SHAPES:
        for name, options in OPTIONS.items():
            model = peft.get_peft_model(base(shape), peft.LoraConfig(r=3, lora_alpha=5, **options)).eval()
            generator = torch.Generator().manual_seed(0)
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.data.normal_(std=0.07, generator=generator)
            model.save_pretrained(folder / shape / name)
            save_file({"logits": logits(model)}, folder / shape / name / "logits.safetensors")


if __name__ == "__main__":
    write_all(Path(sys.argv[1]))
