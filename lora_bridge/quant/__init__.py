"""Base weights that stay in fewer bits."""
