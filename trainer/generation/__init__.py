"""Rollout engines, which write a model's replies. `engine.py` has their protocol."""
