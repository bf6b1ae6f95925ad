"""The trainer, LoRA adapters, optimizers and retain losses."""
