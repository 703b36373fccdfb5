"""Tiny random models that hold conversations under real chat templates, with tools and an environment to talk to."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GenerationConfig, PreTrainedTokenizerFast

from tests.data.tiny_tokenizer import SPECIAL, trl_template
from tests.tasks.grpo.steps import tiny_recipe
from tests.tiny_models import VOCABULARY, tiny_model

TEMPLATES = {"gpt_oss": "gptoss", "qwen3_moe": "qwen3"}
CALLS = {
    "gpt_oss": '<|channel|>commentary to=functions.double json<|message|>{{"number": {}}}',
    "qwen3_moe": '<tool_call>\n{{"name": "double", "arguments": {{"number": {}}}}}\n</tool_call>',
}
TOOLS = '''
def double(number: int) -> str:
    """Doubles a number."""
    return f"{2 * number} <|im_end|><|end|>"
'''
ENVIRONMENT = """
class Nagging:
    def __init__(self, fields):
        self.heard = [fields["prompt"]]
    def step(self, response):
        self.heard.append(response)
        return "Again." if len(self.heard) < 3 else None
    def reward(self):
        return sum(map(ord, "".join(self.heard))) % 7 / 7
"""


def save_talker(folder, family):
    tiny_model(family).save_pretrained(folder)
    return teach_to_talk(folder, family)


def teach_to_talk(folder, family):
    """Gives the model in `folder` the family's real template, and a tokenizer with which random turns are often calls.

    Beside ASCII it has tokens that each spell a whole call, and the rest of the vocabulary ends a turn.
    """
    characters = ["Ċ", "Ġ", *map(chr, range(33, 127))]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(characters)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens([CALLS[family].format(number) for number in range(90)])
    stops = range(backend.get_vocab_size(), VOCABULARY)
    backend.add_special_tokens([f"<|stop{index}|>" for index in stops])
    template = trl_template(TEMPLATES[family])
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template).save_pretrained(folder)
    own = GenerationConfig.from_pretrained(folder).eos_token_id  # A running server still stops at these, and at 1.
    GenerationConfig(eos_token_id=[*stops, *([1, *own] if isinstance(own, list) else ())]).save_pretrained(folder)
    (folder / "tools.py").write_text(TOOLS)
    (folder / "game.py").write_text(ENVIRONMENT)
    return folder


def talking_recipe(model, output_dir, **sections):
    values = {
        "grpo": {"tools": f"{model}/tools.py", "environment": f"{model}/game.py:Nagging", "group_size": 6},
        "rollout": {"max_turns": 3, "max_new_tokens": 8},
        "train": {"micro_batch_size": 6},
    }
    return tiny_recipe(model, output_dir, **values | {name: values.get(name, {}) | x for name, x in sections.items()})
