"""Models in memory: loading, batching, scoring and temporary edits."""
