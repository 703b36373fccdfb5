"""Starts the workers for a recipe's reward, tools and environment, and checks that the rows have what they need."""

from contextlib import ExitStack, closing

from lora_bridge.data.mixture import Data
from lora_bridge.data.prompts import Prompt
from lora_bridge.errors import UserError, did_you_mean
from lora_bridge.recipe.schema import Recipe
from lora_bridge.rewards import Reward, load_reward
from lora_bridge.rewards.trl_batches import LABEL_COLUMN
from lora_bridge.rollouts.chat_format import ChatFormat
from lora_bridge.rollouts.environment import Environment
from lora_bridge.rollouts.episodes import Rules
from lora_bridge.rollouts.tools import Toolbox
from lora_bridge.sampling.protocol import Decoding
from lora_bridge.tasks.grpo.grading import Grader
from lora_bridge.tasks.protocol import TaskContext

_ROWS_CHECKED = 100


def open_grader(recipe: Recipe, context: TaskContext, stack: ExitStack) -> Grader:
    """Returns what plays and grades the recipe's episodes. Closing `stack` ends its workers."""
    grpo = recipe.grpo
    rollout = recipe.rollout
    limits = (grpo.reward_timeout, grpo.reward_concurrency)
    if grpo.reward is None:
        reward = Reward({}, *limits)
    else:
        reward = load_reward(grpo.reward, timeout_seconds=grpo.reward_timeout, concurrency=grpo.reward_concurrency)
    stack.callback(reward.close)
    toolbox = stack.enter_context(closing(Toolbox(grpo.tools, *limits))) if grpo.tools else None
    environment = stack.enter_context(closing(Environment(grpo.environment, *limits))) if grpo.environment else None
    chat = None
    if rollout.max_turns > 1:
        chat = ChatFormat(recipe.data, context.tokenizer, context.stop_token_ids, toolbox.schemas if toolbox else None)
    decoding = Decoding(
        min(rollout.max_new_tokens, rollout.most_tokens),
        chat.stop_token_ids if chat else context.stop_token_ids,
        rollout.temperature,
        grpo.routing_replay,
        max_episode_tokens=rollout.most_tokens if chat else None,
    )
    return Grader(Rules(context.tokenizer, decoding, rollout.max_turns, chat, toolbox, environment), reward)


def check_rows_serve(reward: Reward, data: Data[Prompt], *, has_environment: bool) -> None:
    """Refuses data whose first rows lack the label, or a column, that a part of the reward cannot do without."""
    for kind, mixture in (("training", data.train), ("held-out", data.eval)):
        first_rows = {source: rows[:_ROWS_CHECKED] for source, rows in mixture.splits.items()} if mixture else {}
        for source, rows in first_rows.items():
            if reward.needs_label and all(prompt.label is None for prompt in rows):
                other_fix = ", or set grpo.reward=null to use the environment's reward alone" if has_environment else ""
                raise UserError(
                    f"grpo.reward needs labels, and the {kind} rows have none in {source}. "
                    f"Name their column in data.columns.label{other_fix}."
                )
        # A column may belong to one source of a mixture. The others pass None for it, as in TRL.
        prompts = [prompt for rows in first_rows.values() for prompt in rows]
        columns = {name for prompt in prompts for name in prompt.columns}
        columns |= {LABEL_COLUMN for prompt in prompts if prompt.label is not None}
        for part, needs in reward.needs.items():
            if prompts and (missing := [name for name in needs["columns"] if name not in columns]):
                raise UserError(
                    f"The reward {part!r} takes the column {missing[0]!r}, which the {kind} rows lack."
                    f"{did_you_mean(missing[0], columns)} They have {', '.join(sorted(columns))}."
                )
