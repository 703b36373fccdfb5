"""Direct preference optimisation: raise the chosen answer of each pair over the rejected one. See docs/dpo.md."""
