"""From a recipe to a finished run, and `LoraTrainer` for a loop of one's own."""
