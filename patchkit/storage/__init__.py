"""Atomic writes, JSON files, digests, file modes and the Hub client."""
