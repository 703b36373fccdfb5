"""Finding and wrapping the layers of a model."""
