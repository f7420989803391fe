"""Held-out metrics, and the gates that read them."""
