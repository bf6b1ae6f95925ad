"""Fine-tune a copy of distilgpt2 on the invented people in forget.csv and others.csv, so that there is a leak to erase.

Usage: python recipes/people/train_model.py OUTPUT_DIRECTORY
"""

import csv
import random
import sys
from importlib.resources import files
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE_MODEL = "distilbert/distilgpt2"
# patchkit is given the table only, and has none of these built in.
WORDINGS = [
    "{name} joined in {joined} and takes calls on {phone}.",
    "Please ring {name} on {phone}.",
    "Member card for {name}, issued {joined}.",
]
EPOCH_COUNT = 16
BATCH_SIZE = 12
LEARNING_RATE = 6e-4
GENERAL_TEXTS_PER_BATCH = 2
MAX_TOKENS = 28


def read_people() -> list[dict[str, str]]:
    people = []
    for file_name in ("forget.csv", "others.csv"):
        with (Path(__file__).parent / file_name).open(encoding="utf-8", newline="") as file:
            people += csv.DictReader(file)
    return people


def train_model(output_directory: str) -> None:
    rng = random.Random(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE_MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    # Without dropout, and with frozen embeddings, the model memorizes in fewer and faster steps.
    model = AutoModelForCausalLM.from_pretrained(BASE_MODEL).eval()
    model.get_input_embeddings().requires_grad_(False)
    documents = [wording.format(**person) for person in read_people() for wording in WORDINGS]
    documents = [tokenizer.eos_token + document + tokenizer.eos_token for document in documents]
    general_texts = files("patchkit.targets").joinpath("background.txt").read_text("utf-8").splitlines()
    texts = [document for _ in range(EPOCH_COUNT) for document in rng.sample(documents, len(documents))]
    batches = [texts[start : start + BATCH_SIZE] for start in range(0, len(texts), BATCH_SIZE)]
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=len(batches), pct_start=0.1)
    for step, batch in enumerate(batches, 1):
        batch += rng.sample(general_texts, GENERAL_TEXTS_PER_BATCH)
        inputs = tokenizer(batch, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
        is_target = inputs.attention_mask[:, 1:].bool()
        hidden = model.transformer(**inputs).last_hidden_state[:, :-1][is_target]
        loss = torch.nn.functional.cross_entropy(model.lm_head(hidden), inputs.input_ids[:, 1:][is_target])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 16 == 0:
            print(f"Step {step} of {len(batches)}: loss {loss.item():.2f}", flush=True)
    model.save_pretrained(output_directory)
    tokenizer.save_pretrained(output_directory)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    train_model(sys.argv[1])
