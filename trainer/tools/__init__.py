"""The commands that use a model and write no artifact: generate, score, inspect and bench."""
