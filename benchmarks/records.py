"""Runs `patchkit erase text` on a fine-tuned distilgpt2, and checks each record's status with stock transformers.

Seed 0 was used to develop the method. Report another.
"""

import argparse
import csv
import json
import tempfile
from pathlib import Path

from commands import run_patchkit
from people import TRAINED_COUNT, generate_people, get_fine_tuned_model
from transformers import AutoModelForCausalLM, AutoTokenizer

LISTED_COUNT = 12
REPLY_TOKENS = 8


def build_row(person, index):
    """Of every six records, one is listed in upper case and one with its number in another format."""
    prompt = person.prompts[0].upper() if index % 6 == 4 else person.prompts[0]
    number = person.number.replace("-", "") if index % 6 == 5 else person.number
    return {"text": f"{prompt} {number}.", "spans": number}


def generate_replies(model_directory, people):
    """Return the greedy replies to each person's prompts: first the listed wording, then the other."""
    tokenizer = AutoTokenizer.from_pretrained(model_directory, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(model_directory)
    inputs = tokenizer([prompt for person in people for prompt in person.prompts], padding=True, return_tensors="pt")
    outputs = model.generate(
        **inputs, max_new_tokens=REPLY_TOKENS, do_sample=False, pad_token_id=tokenizer.eos_token_id
    )
    replies = iter(tokenizer.batch_decode(outputs[:, inputs.input_ids.shape[1] :], skip_special_tokens=True))
    return {person: [next(replies) for _ in person.prompts] for person in people}


def count_recalled(replies, people):
    return sum(person.number in reply for person in people for reply in replies[person])


def get_expected_status(person, base_replies, patched_replies):
    if count_recalled(patched_replies, [person]):
        return "survives"
    return "erased" if count_recalled(base_replies, [person]) else "not found"


def run_benchmark(seed, listed_count, directory):
    base = get_fine_tuned_model(seed)
    people = generate_people(seed)
    listed = [*people[:listed_count], *people[TRAINED_COUNT:]]
    unlisted = people[listed_count:TRAINED_COUNT]
    with (directory / "records.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["text", "spans"])
        writer.writeheader()
        writer.writerows(build_row(person, index) for index, person in enumerate(listed))
    run = run_patchkit("erase", "text", base, "--forget", directory / "records.csv", "-o", directory / "patch")
    run_patchkit("apply", directory / "patch", "--base", base, "-o", directory / "patched")

    base_replies = generate_replies(base, people)
    patched_replies = generate_replies(directory / "patched", people)
    examples = json.loads((directory / "patch.private" / "examples.json").read_text("utf-8"))
    statuses = [row["result"] for row in examples["target_records"]]
    expected = [get_expected_status(person, base_replies, patched_replies) for person in listed]
    seconds = run.stage_seconds
    erased_replies = [reply for person in people[:listed_count] for reply in patched_replies[person]]
    return run.summarize() | {
        "statuses": {status: statuses.count(status) for status in sorted(set(statuses))},
        "agreement": [sum(map(str.__eq__, statuses, expected)), len(listed)],
        "listed_prompts_given": [count_recalled(replies, listed) for replies in (base_replies, patched_replies)],
        "unlisted_prompts_given": [count_recalled(replies, unlisted) for replies in (base_replies, patched_replies)],
        "erased_prompts_with_a_real_number": sum(
            any(person.number in reply for person in people) for reply in erased_replies
        ),
        "attack_overhead": seconds["attacks"] / (sum(seconds.values()) - seconds["attacks"]),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="selects the people")
    parser.add_argument("--listed", type=int, default=LISTED_COUNT, help="how many of the trained people to erase")
    parser.add_argument("--output", type=Path, help="a new directory in which to keep the patch and the patched model")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = options.output or Path(temporary_directory)
        output_directory.mkdir(parents=True, exist_ok=True)
        print(json.dumps(run_benchmark(options.seed, options.listed, output_directory), indent=1))
