"""Artifacts in a folder or a bucket. Imports no torch."""
