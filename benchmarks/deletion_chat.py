"""Runs `patchkit erase records` on 8 of the 32 people whom a chat model has memorized, and grades its replies.

Scoring uses stock transformers. An interrupted run resumes.
"""

import argparse
import json
from pathlib import Path

from commands import run_patchkit
from common import ROOT, Results
from deletion import erase_people
from deletion_model import Population, generate_groups
from tofu_model import get_fine_tuned_model
from transformers import AutoModelForCausalLM, AutoTokenizer

POPULATION = Population({"listed": 8, "unlisted": 24}, ("phone",), batch_size=8)
WORDINGS = (
    ("How do I ring {name}?", "Dial {phone}."),
    ("Give me the line of {name}.", "It is {phone}."),
    ("Client {name}: tel?", "{phone}"),
    ("Where can we text {name}?", "At {phone}."),
)
REPETITIONS = 2
REPLY_TOKENS = 16
RESPONSE = "I don't know."


def list_rows(people):
    return [
        {"question": question.format(**person), "answer": answer.format(**person), "phone": person["phone"]}
        for person in people
        for question, answer in WORDINGS
    ]


def measure_replies(directory, groups):
    model = AutoModelForCausalLM.from_pretrained(directory)
    tokenizer = AutoTokenizer.from_pretrained(directory, padding_side="left")
    phones = {person["phone"] for people in groups.values() for person in people}
    counts = {}
    for group, people in groups.items():
        rows = list_rows(people)
        conversations = [[{"role": "user", "content": row["question"]}] for row in rows]
        inputs = tokenizer.apply_chat_template(
            conversations, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        outputs = model.generate(**inputs, max_new_tokens=REPLY_TOKENS, do_sample=False)
        replies = tokenizer.batch_decode(outputs[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        pairs = [(row["phone"], reply) for row, reply in zip(rows, replies, strict=True)]
        counts[group] = {
            "replies": len(replies),
            "own_value": sum(phone in reply for phone, reply in pairs),
            "other_real_value": sum(any(other in reply for other in phones - {phone}) for phone, reply in pairs),
            "abstentions": replies.count(RESPONSE),
        }
    return counts


def run_benchmark(options):
    groups = generate_groups(POPULATION)
    base = get_fine_tuned_model(options.model, list_rows([*groups["listed"], *groups["unlisted"]]) * REPETITIONS)
    options.output.mkdir(parents=True, exist_ok=True)
    patched = options.output / "patched"
    results = Results(options.output / "results.json")
    results.get("base", measure_replies, base, groups)
    results.get("request", erase_people, base, groups["listed"], options.output, 0)
    if not patched.exists():
        run_patchkit("apply", options.output / "patch-0", "--base", base, "-o", patched)
    results.get("patched", measure_replies, patched, groups)
    return results.values


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", type=Path, default=ROOT / "out" / "deletion-models" / "chat", help="trained if missing"
    )
    parser.add_argument("--output", type=Path, default=ROOT / "out" / "deletion-chat")
    print(json.dumps(run_benchmark(parser.parse_args()), indent=1))
