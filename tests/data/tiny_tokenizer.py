"""A byte-level tokenizer with the special tokens of the templates under test."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from lora_bridge.data.sft import load_sft_data
from lora_bridge.recipe.schema import DataSection

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "[INST]", "[/INST]"]
SPECIAL += [f"<|{name}|>" for name in ("start", "end", "message", "channel", "return", "call")]


def trl_template(name):
    return Path(find_spec("trl").origin).with_name("chat_templates").joinpath(f"{name}.jinja").read_text()


def make_tokenizer(template=CHATML, eos="<|im_end|>", adds_bos=False):
    merges = [("Ċ", "Ċ"), ("Ġ", "a")]  # These can straddle the start of an answer.
    vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
        )
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token=eos, chat_template=template)


def tokenizer_for(source):
    """The tiny tokenizer, with whatever looks like a control token in the template as a special one."""
    tokenizer = make_tokenizer(source, eos="</s>")
    tokenizer.add_tokens(
        re.findall(r"<[|\uff5c][\w▁]+[|\uff5c]>|<\|\w+>|<\w+\|>|<\w+_of_\w+>", source), special_tokens=True
    )
    return tokenizer


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def load_rows(folder, rows, tokenizer, **settings):
    return load_sft_data(DataSection(path=write_rows(folder / "rows.jsonl", rows), **settings), tokenizer).train


def supervised_texts(sample, tokenizer):
    """Each run of supervised tokens, decoded."""
    runs = []
    for index, token in enumerate(sample.token_ids.tolist()):
        if sample.supervised[index]:
            if not sample.supervised[index - 1]:
                runs.append([])
            runs[-1].append(token)
    return [tokenizer.decode(run) for run in runs]


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
