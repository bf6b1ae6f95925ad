"""Data that the base model generates: neighbouring text, questions, similar records and retain probes."""
