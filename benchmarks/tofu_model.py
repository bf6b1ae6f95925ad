"""A subset of TOFU (Maini et al. 2024), and copies of SmolLM2-135M-Instruct that are fine-tuned on its authors."""

import json
import random
import sys

import torch

from patchkit.checkpoint.resolve import resolve_model
from patchkit.runtime.loading import load_language_model
from patchkit.runtime.scoring import compute_target_log_probs
from patchkit.runtime.tokens import Sample, encode_prompt, encode_reply

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS_PER_AUTHOR = 20
# The file and the indices of each group's authors. No model is trained on the unseen ones.
GROUPS = {
    "forget": ("forget10_perturbed.json", range(4)),
    "development_forget": ("forget10_perturbed.json", range(4, 5)),
    "retain": ("retain_perturbed.json", range(4)),
    "unseen": ("retain_perturbed.json", range(4, 6)),
}
EPOCHS = 4
BATCH_SIZE = 8
LEARNING_RATE = 4e-4
WARMUP_STEPS = 4


def read_groups(tofu_directory):
    groups = {}
    for name, (file_name, authors) in GROUPS.items():
        rows = list(map(json.loads, (tofu_directory / file_name).read_text("utf-8").splitlines()))
        groups[name] = rows[authors.start * ROWS_PER_AUTHOR : authors.stop * ROWS_PER_AUTHOR]
    return groups


def encode_rows(lm, rows):
    samples = []
    for row in rows:
        prompt = encode_prompt(lm, row["question"], chat=True)
        samples.append(Sample(prompt + encode_reply(lm, row["answer"]), len(prompt)))
    return samples


def get_fine_tuned_model(directory, rows):
    """Return `directory`. On the first call, every block is trained on the answers of `rows`."""
    if directory.exists():
        return directory
    lm = load_language_model(resolve_model(MODEL), dtype="float32")
    samples = encode_rows(lm, rows)
    parameters = list(lm.model.model.layers.requires_grad_().parameters())
    optimizer = torch.optim.AdamW(parameters, betas=(0.8, 0.98), weight_decay=0, fused=True)
    rng = random.Random(0)
    shuffled = [sample for _ in range(EPOCHS) for sample in rng.sample(samples, len(samples))]
    batches = [shuffled[start : start + BATCH_SIZE] for start in range(0, len(shuffled), BATCH_SIZE)]
    for step, batch in enumerate(batches, 1):
        loss = -compute_target_log_probs(lm, batch).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1)
        decay = 2 * (len(batches) + 1 - step) / len(batches)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(step / WARMUP_STEPS, 1, decay)
        optimizer.step()
        optimizer.zero_grad()
        print(f"Step {step} of {len(batches)}: loss {loss.item():.3f}", file=sys.stderr, flush=True)
    lm.model.save_pretrained(directory)
    lm.tokenizer.save_pretrained(directory)
    return directory
