"""Whole jobs, each a few named stages."""
