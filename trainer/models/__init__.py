"""Transformers' own models, behind the few interfaces that the stages use."""
