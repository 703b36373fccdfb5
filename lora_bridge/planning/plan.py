"""A recipe's memory on a given number of GPUs, for `lora-bridge plan`, and for the start of a run or a rehearsal."""

import math
from collections.abc import Callable

from lora_bridge.errors import UserError
from lora_bridge.planning.engine_rules import engine_for, layout_works
from lora_bridge.planning.estimate import Estimate, Estimator, gigabytes
from lora_bridge.planning.known_models import model_config
from lora_bridge.planning.memory_keys import check_memory_keys
from lora_bridge.planning.settings import megatron_settings
from lora_bridge.planning.suggestions import suggest
from lora_bridge.recipe.schema import Recipe
from lora_bridge.recipe.workload import Workload

WorkloadOf = Callable[[Recipe], Workload]


class Plan:
    """The engine that `recipe` takes on `world_size` GPUs and the memory that it needs, whatever this machine has.

    Making one refuses a parallel layout, or a setting, that the engine cannot run.
    """

    def __init__(self, recipe: Recipe, workload_of: WorkloadOf, world_size: int) -> None:
        self._recipe = recipe
        self._workload_of = workload_of
        self._world_size = world_size
        self.config = model_config(recipe.model)
        self.engine, self.reason = engine_for(recipe, self.config, world_size)
        check_memory_keys(recipe, self.config, workload_of(recipe).rollout_backend)
        self._estimator = Estimator(recipe, self.config)
        self.memory = self._estimate(recipe)

    def suggestion(self, capacity: float) -> list[str]:
        """Returns overrides with which the run would fit GPUs of `capacity` bytes. None may be needed, or found."""
        return suggest(self._recipe, self._world_size, capacity, self._need)

    def advice(self, capacity: float) -> str:
        """Returns a sentence on how to fit GPUs of `capacity` bytes, which the run does not."""
        if overrides := self.suggestion(capacity):
            return f"It would fit {gigabytes(capacity)} with: {' '.join(overrides)}"
        return f"No setting makes it fit {gigabytes(capacity)} each. Use more GPUs, or larger ones."

    def _need(self, recipe: Recipe) -> float:
        try:
            return self._estimate(recipe).total if layout_works(recipe, self.config, self._world_size) else math.inf
        except UserError:
            return math.inf

    def _estimate(self, recipe: Recipe) -> Estimate:
        workload = self._workload_of(recipe)
        engine, _ = engine_for(recipe, self.config, self._world_size)
        megatron = megatron_settings(recipe) if engine == "megatron" else None
        return self._estimator.estimate(recipe, workload, megatron, self._world_size)
