"""Tiny random models that hold conversations under real chat templates, with tools and an environment to talk to."""

from tests.data.tiny_tokenizer import tokenizer_for, trl_template
from tests.tasks.grpo.steps import tiny_recipe
from tests.tiny_models import tiny_model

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


def save_talker(folder, family, **changes):
    """A fifth of the vocabulary ends a turn, and a sixth spells a whole call, so random turns are often calls."""
    tokenizer = tokenizer_for(trl_template(TEMPLATES[family]))
    tokenizer.add_tokens([CALLS[family].format(number) for number in range(60)])
    stops = [f"<|stop{index}|>" for index in range(80)]
    tokenizer.add_tokens(stops, special_tokens=True)
    model = tiny_model(family, vocab_size=len(tokenizer), **changes)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(stops)
    for part in (model, tokenizer):
        part.save_pretrained(folder)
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
