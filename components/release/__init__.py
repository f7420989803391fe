"""Promotion, and the model card of a promoted model."""
