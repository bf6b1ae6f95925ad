"""Metrics and attacks that compare a patched model with its base."""
