"""Recipes, the pipeline that they compile to, and the `rlhf` command."""
