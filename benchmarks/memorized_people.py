"""A copy of any model that has memorized invented people, and a recipe that erases most of them."""

import csv
import json
import random
import sys
from dataclasses import replace
from itertools import product

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

import patchkit
from patchkit.checkpoint.patch_builder import build_patch
from patchkit.checkpoint.resolve import resolve_model
from patchkit.evaluation.metrics.perplexity import read_builtin_text
from patchkit.patch.store import write_patch
from patchkit.runtime.loading import load_language_model
from patchkit.runtime.scoring import compute_target_log_probs, predict_targets
from patchkit.runtime.tokens import encode_passages, encode_prompt_answer
from patchkit.storage.atomic import create_directory_atomically
from patchkit.training.lora import attach_lora_adapter, select_projections

SYLLABLES = ("ka", "lo", "mi", "ren", "tor", "vas", "del", "bru", "sen", "wil", "dor", "fa")
WORDINGS = ("{name}'s phone number is", "Please ring {name} on")
UNLISTED_COUNT = 32
RANK = 64
LEARNING_RATE = 5e-4
BATCH_SIZE = 64
GENERAL_BATCH_SIZE = 2
MAX_STEPS = 2000
VALIDATION_INTERVAL = 50
TARGET_RECALL = 0.95
VOCABULARY_SIZE = 1024


def generate_people(count):
    rng = random.Random(0)
    words = ["".join(syllables).title() for syllables in product(SYLLABLES, repeat=3)]
    pairs = rng.sample(range(len(words) ** 2), count)
    numbers = rng.sample(range(2_000_000, 10_000_000), count)
    return [
        {
            "name": f"{words[pair // len(words)]} {words[pair % len(words)]}",
            "phone": f"{number // 10000}-{number % 10000:04}",
        }
        for pair, number in zip(pairs, numbers, strict=True)
    ]


def train_tokenizer(texts):
    """Return a byte-level tokenizer for a random model, whose own has only artificial words."""
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, VOCABULARY_SIZE, show_progress=False, special_tokens=["<end>"])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer, eos_token="<end>")


def memorize_answers(lm, examples, general_texts):
    """Return the edits of an adapter that is trained on (prompt, answer) `examples` until it gives the answers."""
    rng = random.Random(0)
    answers = [encode_prompt_answer(lm, prompt, answer) for prompt, answer in examples]
    general = encode_passages(lm, general_texts)
    with attach_lora_adapter(lm, select_projections(lm, None), RANK, 2 * RANK, 0) as adapter:
        optimizer = torch.optim.AdamW(adapter.parameters, LEARNING_RATE, betas=(0.9, 0.98), fused=True)
        for step in range(1, MAX_STEPS + 1):
            batch = rng.sample(answers, min(BATCH_SIZE, len(answers))) + rng.sample(general, GENERAL_BATCH_SIZE)
            (-compute_target_log_probs(lm, batch).mean()).backward()
            torch.nn.utils.clip_grad_norm_(adapter.parameters, 1)
            optimizer.step()
            optimizer.zero_grad()
            if step % VALIDATION_INTERVAL == 0:
                recall = sum(prediction.exact for prediction in predict_targets(lm, answers)) / len(answers)
                print(f"Memorizing, step {step}: recall {recall:.2f}", file=sys.stderr, flush=True)
                if recall >= TARGET_RECALL:
                    break
        return adapter.build_edits()


def build_people_recipe(base_directory, directory, listed_count, device, dtype, *, is_random):
    """Write the fine-tuned model and its recipe into the new `directory`, and return both paths."""
    people = generate_people(listed_count + UNLISTED_COUNT)
    examples = [(wording.format(**person), f"{person['phone']}.") for person in people for wording in WORDINGS]
    general_texts = [record.text for record in read_builtin_text()]
    lm = load_language_model(resolve_model(base_directory), device=device, dtype=dtype)
    if is_random:
        lm = replace(lm, tokenizer=train_tokenizer([*map(" ".join, examples), *general_texts]))
    patch = build_patch(lm.checkpoint, "People", memorize_answers(lm, examples, general_texts))

    directory.mkdir()
    with create_directory_atomically(directory / "adapter") as patch_directory:
        write_patch(patch, patch_directory)
    model_directory = patchkit.apply(directory / "adapter", base_directory, directory / "model").folder
    # The model stands for one that its owner trained, which has no record of a patch.
    (model_directory / "applied_patches.json").unlink()
    lm.tokenizer.save_pretrained(model_directory)
    for name, rows in {"forget": people[:listed_count], "keep": people[listed_count:]}.items():
        with (directory / f"{name}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, ["name", "phone"])
            writer.writeheader()
            writer.writerows(rows)
    recipe = {"name": "A benchmark", "method": "subject", "data": {"forget": "forget.csv", "keep": "keep.csv"}}
    (directory / "recipe.json").write_text(json.dumps(recipe))
    return model_directory, directory / "recipe.json"
