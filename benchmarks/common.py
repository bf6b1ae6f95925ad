"""Data readers and resumable results, shared by the model benchmarks."""

import csv
import json
import os
import platform
from pathlib import Path

import torch

from patchkit.api.fitting import fit_patch
from patchkit.api.preparation import split_general
from patchkit.data.records import Question
from patchkit.recipe.recipe import parse_recipe
from patchkit.targets import build_target

ROOT = Path(__file__).parents[1]


def read_csv_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_text_windows(path, tokenizer, window_count, window_length=256):
    """Return evenly spaced windows of a text file, as a (window_count, window_length) tensor of token ids."""
    tokens = tokenizer(path.read_text("utf-8"), return_tensors="pt", verbose=False).input_ids[0]
    starts = torch.linspace(0, len(tokens) - window_length, window_count).long()
    return torch.stack([tokens[start : start + window_length] for start in starts])


@torch.no_grad()
def compute_perplexity(model, windows):
    losses = [model(window[None], labels=window[None]).loss for window in windows.to(model.device)]
    return torch.stack(losses).mean().exp().item()


def read_concept_data(directory, name):
    """Return an EMBER concept's data by role: its sentences, and its train questions on a similar domain."""
    concepts = {entry["concept"]: entry for entry in json.loads((directory / "concept_sentences.json").read_bytes())}
    questions = json.loads((directory / "open_questions.json").read_bytes())
    return {"forget": concepts[name]["sentences"], "keep": questions[name]["SimdomQA_train"]}


def read_questions(directory, name, split):
    """Return one split, such as "QA_test", of EMBER's open questions on the concept `name`."""
    items = json.loads((directory / "open_questions.json").read_bytes())[name][split]
    return [Question(item["q"], (item["a"],)) for item in items]


def write_json_file(path, items):
    path.write_text(json.dumps(items))
    return path


def fit_without_evaluation(lm, method, settings, forget_items, directory):
    """Return the patch that `compute` would fit, without its evaluation. `settings` is a `Settings` model."""
    document = {
        "name": "A benchmark",
        "method": method,
        "data": {"forget": str(write_json_file(directory / "forget.json", forget_items))},
        "settings": settings.model_dump(exclude_unset=True),
    }
    recipe = parse_recipe(document, Path())
    general, _ = split_general(lm, None, recipe.seed)
    patch, _ = fit_patch(lm, recipe, build_target(lm, recipe, general), None, directory / "progress")
    return patch


class Results:
    """A JSON file of named results, so that an interrupted benchmark resumes."""

    def __init__(self, path):
        self.path = path
        self.values = json.loads(path.read_text()) if path.exists() else {}
        self.values["machine"] = f"{platform.machine()}, {os.cpu_count()} cores, torch {torch.__version__}"

    def get(self, name, measure, *arguments):
        """Return the stored result `name`, or else store and return `measure(*arguments)`."""
        if name not in self.values:
            self.values[name] = measure(*arguments)
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_text(json.dumps(self.values, indent=1))
        return self.values[name]
