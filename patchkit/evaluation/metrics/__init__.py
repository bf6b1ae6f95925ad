"""Metrics. Each observes the base and the patched model, and compares the observations."""
