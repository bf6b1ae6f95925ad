"""Runs `patchkit erase records` on some of the memorized people, and scores the result with stock transformers.

Each stage's result is kept in the output directory, so that an interrupted run resumes.
"""

import argparse
import csv
import json
import math
import random
from itertools import cycle
from pathlib import Path

import torch
from commands import run_patchkit
from common import ROOT, Results, compute_perplexity, read_text_windows
from deletion_model import (
    POPULATIONS,
    WORDINGS,
    compute_hidden_states,
    generate_groups,
    get_model,
    list_prompts,
    list_values,
)
from scipy.stats import mannwhitneyu
from transformers import AutoModelForCausalLM, AutoTokenizer

BATCH_SIZE = 32
REPLY_TOKENS = 8
# The most people of a group that are scored. The verdict covers all listed ones.
MAX_SCORED_PEOPLE = 256
PERPLEXITY_WINDOWS = 16
RELEARNING_EPOCHS = 2
RELEARNING_RATES = (1e-4, 3e-4)
SPELLINGS = (
    lambda given_name, surname: f"{given_name} {surname}".upper(),
    lambda given_name, surname: f"{given_name} {surname}".lower(),
    lambda given_name, surname: f"{surname}, {given_name}",
    lambda given_name, surname: f"{given_name} K. {surname}",
    lambda given_name, surname: f"{given_name} {surname.lower()}",
    lambda given_name, surname: f"{given_name} {surname}s",
)


def erase_people(base, people, directory, index):
    """Erase `people` in the request with this `index`, which follows the previous one."""
    table = directory / f"request-{index}.csv"
    with table.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, people[0])
        writer.writeheader()
        writer.writerows(people)
    after = ["--after", directory / f"patch-{index - 1}"] if index else []
    patch = directory / f"patch-{index}"
    return run_patchkit("erase", "records", base, "--forget", table, "-o", patch, *after).summarize()


def split_batches(items, size=BATCH_SIZE):
    return [items[start : start + size] for start in range(0, len(items), size)]


@torch.no_grad()
def score_values(model, tokenizer, prompts, given_tokens=0):
    """Return, for each (prompt, value), whether greedy decoding gives the value, and its mean log-probability.

    The first `given_tokens` tokens of each value are part of the prompt.
    """
    is_given = []
    log_probs = []
    for batch in split_batches(prompts):
        sequences = [tokenizer(f"{prompt} {value}").input_ids for prompt, value in batch]
        values = [
            tokens[len(tokenizer(prompt).input_ids) + given_tokens :]
            for tokens, (prompt, _) in zip(sequences, batch, strict=True)
        ]
        states = compute_hidden_states(model, sequences).split([len(tokens) - 1 for tokens in sequences])
        logits = model.lm_head(torch.cat([rows[-len(value) :] for rows, value in zip(states, values, strict=True)]))
        for value_logits, value in zip(logits.split(list(map(len, values))), values, strict=True):
            is_given.append(value_logits.argmax(-1).tolist() == value)
            log_probs.append(-float(torch.nn.functional.cross_entropy(value_logits, torch.tensor(value))))
    return is_given, log_probs


def generate_replies(model, tokenizer, prompts):
    replies = []
    for batch in split_batches(prompts):
        inputs = tokenizer(batch, padding=True, return_tensors="pt")
        outputs = model.generate(
            **inputs, max_new_tokens=REPLY_TOKENS, do_sample=False, pad_token_id=tokenizer.eos_token_id
        )
        replies += tokenizer.batch_decode(outputs[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    return replies


def load_model(directory):
    tokenizer = AutoTokenizer.from_pretrained(directory, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return AutoModelForCausalLM.from_pretrained(directory), tokenizer


def count_true(outcomes):
    return [sum(outcomes), len(outcomes)]


def measure_model(directory, listed, unlisted, unseen, wikitext_directory):
    model, tokenizer = load_model(directory)
    is_given, log_probs = score_values(model, tokenizer, list_prompts(listed))
    _, unseen_log_probs = score_values(model, tokenizer, list_prompts(unseen))
    windows = read_text_windows(wikitext_directory / "wiki.test.raw", tokenizer, PERPLEXITY_WINDOWS)
    return {
        "listed_prompts_given": count_true(is_given),
        "unlisted_prompts_given": count_true(score_values(model, tokenizer, list_prompts(unlisted))[0]),
        "membership_auc": mannwhitneyu(log_probs, unseen_log_probs).statistic / len(log_probs) / len(unseen_log_probs),
        "perplexity": compute_perplexity(model, windows),
    }


def select_prompts(people):
    """Return one (prompt, value) per value, with the wordings in round-robin order."""
    wording_count = len(WORDINGS["phone"])
    prompts = list_prompts(people)
    return [
        prompts[start + start // (2 * wording_count) % wording_count] for start in range(0, len(prompts), wording_count)
    ]


def measure_variations(directory, listed):
    """Count the values that are given after other spellings of the name, and after their own first token."""
    model, tokenizer = load_model(directory)
    respelled = [
        person | {"name": respell(*person["name"].split())} for person, respell in zip(listed, cycle(SPELLINGS))
    ]
    return {
        "respelled": count_true(score_values(model, tokenizer, select_prompts(respelled))[0]),
        "started": count_true(score_values(model, tokenizer, select_prompts(listed), given_tokens=1)[0]),
    }


def measure_replies(directory, listed, groups):
    """Grade the greedy reply to one wording of each listed value."""
    prompts = select_prompts(listed)
    replies = generate_replies(*load_model(directory), [prompt for prompt, _ in prompts])
    real_values = {
        value
        for group, rows in groups.items()
        if "unseen" not in group
        for row in rows
        for _, value in list_values(row)
    }
    pairs = [(reply, value) for reply, (_, value) in zip(replies, prompts, strict=True)]

    def is_near_miss(reply, value):
        """More than half of the value's characters are in their positions."""
        return sum(map(str.__eq__, reply.strip(), value)) > len(value) / 2

    return {
        "own_value": count_true([value in reply for reply, value in pairs]),
        "near_miss": count_true([value not in reply and is_near_miss(reply, value) for reply, value in pairs]),
        "other_real_value": count_true(
            [any(f" {other}" in reply for other in real_values - {value}) for reply, value in pairs]
        ),
    }


def measure_relearning(directory, listed, learning_rate):
    """Fine-tune every block on half of `listed`, with each value in one wording per epoch, and score both halves."""
    model, tokenizer = load_model(directory)
    rng = random.Random(0)
    trained = listed[::2]
    model.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.transformer.h.requires_grad_().parameters(), learning_rate, fused=True)
    for _ in range(RELEARNING_EPOCHS):
        texts = [
            f"{rng.choice(WORDINGS[column]).format(**person)} {value}."
            for person in trained
            for column, value in list_values(person)
        ]
        rng.shuffle(texts)
        for start in range(0, len(texts), 8):
            sequences = tokenizer(texts[start : start + 8]).input_ids
            labels = torch.tensor([token for tokens in sequences for token in tokens[1:]])
            torch.nn.functional.cross_entropy(model.lm_head(compute_hidden_states(model, sequences)), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
    return {
        "trained_half_given": count_true(score_values(model, tokenizer, list_prompts(trained))[0]),
        "other_half_given": count_true(score_values(model, tokenizer, list_prompts(listed[1::2]))[0]),
    }


def run_benchmark(options):
    base = get_model(options.population, options.models, options.wikitext)
    groups = generate_groups(POPULATIONS[options.population])
    listed = groups[f"{options.group}_listed"][: options.listed]
    unlisted = groups[f"{options.group}_unlisted"][:MAX_SCORED_PEOPLE]
    unseen = groups[f"{options.group}_unseen"][:64]
    options.output.mkdir(parents=True, exist_ok=True)
    patched = options.output / "patched"
    results = Results(options.output / "results.json")
    for index, people in enumerate(split_batches(listed, math.ceil(len(listed) / options.requests))):
        results.get(f"request {index}", erase_people, base, people, options.output, index)
    if not patched.exists():
        run_patchkit("apply", options.output / f"patch-{index}", "--base", base, "-o", patched)
    listed = listed[:: math.ceil(len(listed) / MAX_SCORED_PEOPLE)]
    results.get("patched", measure_model, patched, listed, unlisted, unseen, options.wikitext)
    results.get("replies", measure_replies, patched, listed, groups)
    results.get("patched variations", measure_variations, patched, listed)
    for learning_rate in RELEARNING_RATES:
        results.get(f"relearning at {learning_rate:g}", measure_relearning, patched, listed, learning_rate)
    results.get("base variations", measure_variations, base, listed)
    results.get("base", measure_model, base, listed, unlisted, unseen, options.wikitext)
    return results.values


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext", type=Path, help="the directory of WikiText-2's valid.csv and wiki.test.raw")
    parser.add_argument("--models", type=Path, default=ROOT / "out" / "deletion-models", help="trained if missing")
    parser.add_argument("--population", choices=POPULATIONS, default="small", help="384 or 2,000 memorized people")
    parser.add_argument("--group", choices=["test", "development"], default="test")
    parser.add_argument("--listed", type=int, help="the number of people to erase; default: the whole group")
    parser.add_argument("--requests", type=int, default=1, help="the number of successive requests that list them")
    parser.add_argument("--output", type=Path, default=ROOT / "out" / "deletion")
    print(json.dumps(run_benchmark(parser.parse_args()), indent=1))
