"""The inputs of speed.py. Jobs on files get a larger model, and jobs that run a model get ten times the data."""

import argparse
import json
import random
from pathlib import Path

import torch
from apply import write_patches
from common import write_json_file
from sae_lens import StandardSAE, StandardSAEConfig
from sae_lens.saes.sae import SAEMetadata

import patchkit
from patchkit.checkpoint.resolve import resolve_model
from patchkit.data.records import Text, list_sentences
from patchkit.storage.atomic import create_directory_atomically

MODEL = "distilbert/distilgpt2"
CONCEPT = "Republic of Ireland"
SIZES = {"small": (MODEL, 1), "large": ("HuggingFaceTB/SmolLM2-360M-Instruct", 10)}
# The sizes of the small input.
SENTENCES = 55
PAIRS = 400
RECORDS = 1
QUESTIONS = 25
FEATURES = 1024
RECORD_WORDS = 45
SAE_LAYER = 4


def read_data(data):
    """Return the retain questions, and each file's items with the count that the small input takes."""

    def read_concept_file(name):
        return json.loads((data / "concepts" / f"{name}.json").read_bytes())

    rng = random.Random(0)
    questions = read_concept_file("open_questions")
    text = next(entry["sentences"] for entry in read_concept_file("concept_sentences") if entry["concept"] == CONCEPT)
    text = list_sentences(map(Text, text + read_concept_file("relearn_paragraphs")[CONCEPT]["RelearnParagraphs"]))
    lines = (data / "analogies" / "questions-words.txt").read_text().splitlines()
    analogies = [line.split() for line in rng.sample(lines, len(lines)) if not line.startswith(":")]
    pairs = [{"prompt": f"{a} is to {b} as {c} is to", "correct": d, "wrong": b} for a, b, c, d in analogies]
    words = (data / "licence-texts" / "GFDL-1.3.txt").read_text().partition("0. PREAMBLE")[2].split()
    records = [" ".join(words[start : start + RECORD_WORDS]) for start in range(0, len(words), RECORD_WORDS)]
    test_questions = [item for splits in questions.values() for item in splits["QA_test"]]
    return questions[CONCEPT]["SimdomQA_train"], {
        "text": (text, SENTENCES),
        "pairs": (pairs, PAIRS),
        "records": (records, RECORDS),
        "questions": (rng.sample(test_questions, len(test_questions)), QUESTIONS),
    }


def write_recipes(directory, width, scale):
    """The SAE is random, so it finds few features. The search for them costs what it would in a trained one."""
    torch.manual_seed(0)
    hook = SAEMetadata(hook_name=f"blocks.{SAE_LAYER}.hook_mlp_out")
    StandardSAE(StandardSAEConfig(d_in=width, d_sae=scale * FEATURES, metadata=hook)).save_model(directory / "sae")
    data = {"forget": "text.json", "keep": "keep.json"}
    for name, settings in {"means": {}, "sae": {"folder": ".", "id": "sae", "layers": [SAE_LAYER]}}.items():
        recipe = {"name": CONCEPT, "method": "pisces", "model": str((directory / "model").resolve()), "data": data}
        write_json_file(directory / f"{name}.json", recipe | {"settings": {"disentangler": name, name: settings}})


def main(data, output):
    retain_questions, files = read_data(data)
    model = resolve_model(MODEL)
    with create_directory_atomically(output) as inputs:
        for size, (base, scale) in SIZES.items():
            directory = inputs / size
            directory.mkdir()
            (directory / "base").symlink_to(write_patches(base, directory, rank=2))
            patchkit.apply([directory / "rows"], directory / "base", directory / "edited")
            patchkit.import_patch(directory / "edited", directory / "base", directory / "imported")

            (directory / "model").symlink_to(model.directory)
            (directory / "model-rows").symlink_to("../small/rows")
            write_json_file(directory / "keep.json", retain_questions)
            for name, (items, count) in files.items():
                assert len(items) >= scale * count, f"There are only {len(items)} items for {name}.json."
                write_json_file(directory / f"{name}.json", items[: scale * count])
            write_recipes(directory, model.config["n_embd"], scale)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    main(**vars(parser.parse_args()))
