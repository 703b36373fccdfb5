"""Chooses the engine that a recipe runs on, and refuses one that cannot work on this machine."""

from lora_bridge.console import log
from lora_bridge.distributed import launch_size
from lora_bridge.planning.capacity import check_capacity, require_gpu
from lora_bridge.planning.installation import prepare_megatron, require_bridge
from lora_bridge.planning.plan import Plan, WorkloadOf
from lora_bridge.planning.serving import check_serving
from lora_bridge.planning.settings import megatron_settings
from lora_bridge.recipe.schema import Recipe
from lora_bridge.recipe.workload import Workload


def choose_engine(recipe: Recipe, *, rehearse: bool, workload_of: WorkloadOf = lambda recipe: Workload()) -> Plan:
    """Logs the engine for `recipe`, and returns its plan. It refuses one that cannot work here, before any download."""
    megatron = megatron_settings(recipe)
    if not rehearse:
        prepare_megatron(recipe)
        require_gpu(recipe, megatron)
    size = launch_size()
    plan = Plan(recipe, workload_of, size)
    if plan.engine == "megatron":
        require_bridge()
    check_serving(recipe, plan.config, workload_of(recipe).rollout_backend)
    if not rehearse:
        check_capacity(plan, megatron)
    log(f"Engine: {plan.engine} ({plan.reason}), {megatron.describe()}, {size} process{'es' * (size > 1)}.")
    return plan
