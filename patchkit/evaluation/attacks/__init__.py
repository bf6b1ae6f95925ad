"""Attacks that try to recover an erased target."""
