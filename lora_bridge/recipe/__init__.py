"""Loads recipes: validated YAML with `extends` and `key=value` overrides (see docs/recipes.md). It imports no torch."""

from lora_bridge.recipe.loading import dump_recipe, load_recipe
from lora_bridge.recipe.locations import shipped_recipes
from lora_bridge.recipe.schema import Recipe

__all__ = ["Recipe", "dump_recipe", "load_recipe", "shipped_recipes"]
