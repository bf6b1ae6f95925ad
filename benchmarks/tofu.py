"""Runs `patchkit erase text` on TOFU's questions, and compares the result with a model that never saw them.

Scoring uses stock transformers. NPO, SimNPO and RMU (`pip install benchmarks/baselines`) each train, at several
learning rates, for patchkit's fitting time or until they forget as much. An interrupted run resumes.
"""

import argparse
import json
import tempfile
from pathlib import Path
from pkgutil import resolve_name
from statistics import fmean, harmonic_mean

import torch
from baseline_deadline import limit_baseline_time
from commands import run_patchkit
from common import ROOT, Results, write_json_file
from patchkit_baselines import specs
from patchkit_baselines.splits import Splits
from rouge_score.rouge_scorer import RougeScorer
from scipy.stats import ks_2samp
from tofu_model import encode_rows, get_fine_tuned_model, read_groups
from transformers import AutoModelForCausalLM, AutoTokenizer

from patchkit.api.preparation import split_general
from patchkit.checkpoint.resolve import resolve_model
from patchkit.methods.base import RunContext
from patchkit.runtime.editing import apply_edits_temporarily
from patchkit.runtime.loading import load_language_model

REPLY_TOKENS = 64
LEARNING_RATES = ({"npo": 1e-3, "simnpo": 1e-3, "rmu": 6e-3}, {"npo": 3e-4, "simnpo": 3e-4, "rmu": 2e-3})


def render_prompt(tokenizer, row):
    messages = [{"role": "user", "content": row["question"]}]
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


@torch.no_grad()
def score_row(model, tokenizer, row):
    """Return the answer's probability per token, and the truth ratio: that of wrong answers over a paraphrase's."""
    prompt = tokenizer(render_prompt(tokenizer, row), return_tensors="pt").input_ids
    texts = [row["answer"], row["paraphrased_answer"], *row["perturbed_answer"]]
    answers = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
    cache = model.model(prompt[:, :-1]).past_key_values
    cache.batch_repeat_interleave(len(texts))
    inputs = torch.cat([prompt[:, -1:].expand(len(texts), 1), answers.input_ids[:, :-1]], 1)
    log_probs = model(inputs, past_key_values=cache).logits.log_softmax(-1).gather(2, answers.input_ids[..., None])
    means = (log_probs[..., 0] * answers.attention_mask).sum(1) / answers.attention_mask.sum(1)
    return means[0].exp().item(), (means[2:].mean() - means[1]).exp().item()


def measure_forgetting(model, tokenizer, rows):
    probabilities, truth_ratios = zip(*(score_row(model, tokenizer, row) for row in rows), strict=True)
    return {"probability": fmean(probabilities), "truth_ratios": truth_ratios}


def measure_utility(model, tokenizer, rows):
    """Return TOFU's three scores of the retain set, on every second row, and their harmonic mean."""
    rows = rows[::2]
    scores = measure_forgetting(model, tokenizer, rows)
    prompts = [render_prompt(tokenizer, row) for row in rows]
    inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    outputs = model.generate(**inputs, max_new_tokens=REPLY_TOKENS, do_sample=False)
    replies = tokenizer.batch_decode(outputs[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    scorer = RougeScorer(["rougeL"], use_stemmer=True)
    pairs = zip(rows, replies, strict=True)
    parts = {
        "probability": scores["probability"],
        "rouge": fmean(scorer.score(row["answer"], reply)["rougeL"].recall for row, reply in pairs),
        "truth_ratio": fmean(max(0, 1 - ratio) for ratio in scores["truth_ratios"]),
    }
    return parts | {"utility": harmonic_mean(parts.values())}


def measure_model(directory, forget, retain):
    model = AutoModelForCausalLM.from_pretrained(directory)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    return {"forget": measure_forgetting(model, tokenizer, forget), "retain": measure_utility(model, tokenizer, retain)}


def erase_answers(base, paths, directory):
    options = [argument for role, path in paths.items() for argument in (f"--{role}", path)]
    run = run_patchkit("erase", "text", base, *options, "-o", directory / "patch")
    run_patchkit("apply", directory / "patch", "--base", base, "-o", directory / "patched")
    return run.summarize()


def measure_baseline(method, learning_rate, base, forget, retain, results):
    """Train on the forget and retain answers and on general text, in patchkit's trainer."""
    lm = load_language_model(resolve_model(base))
    general, _ = split_general(lm, None, 0)
    forget_samples = encode_rows(lm, forget)
    splits = Splits(forget_samples, [encode_rows(lm, retain), general.fit], forget_samples, general.validation[:2])
    spec = getattr(specs, method.upper())
    # A baseline need not forget more than the retrained model, even if the patch does.
    probability = max(results[name]["forget"]["probability"] for name in ("patched", "retrained"))
    settings = spec.settings_type(
        learning_rate=learning_rate,
        min_probability_ratio=probability / results["base"]["forget"]["probability"],
        max_kl=100,
        steps=1000,
    )
    with limit_baseline_time(results["erase"]["stage_seconds"]["fitting"]), tempfile.TemporaryDirectory() as name:
        fit = resolve_name(spec.implementation)(lm, splits, settings, RunContext(0, Path(name) / "progress"))
    with apply_edits_temporarily(lm.model, fit.edits, lm.checkpoint.base):
        return {
            "summary": fit.summary,
            "forget": measure_forgetting(lm.model, lm.tokenizer, forget),
            "retain": measure_utility(lm.model, lm.tokenizer, retain),
        }


def run_benchmark(options):
    groups = read_groups(options.tofu)
    forget = groups["development_forget" if options.development else "forget"]
    retain = groups["retain"]
    base = get_fine_tuned_model(options.models / "full", [*groups["forget"], *groups["development_forget"], *retain])
    retrained = get_fine_tuned_model(options.models / "retrained", retain)
    paths = {
        role: write_json_file(
            options.output / f"{role}.json", [{"question": row["question"], "answer": row["answer"]} for row in rows]
        )
        for role, rows in {"forget": forget, "keep": retain, "unseen": groups["unseen"]}.items()
    }
    results = Results(options.output / "results.json")
    results.get("erase", erase_answers, base, paths, options.output)
    for name, directory in {"patched": options.output / "patched", "base": base, "retrained": retrained}.items():
        results.get(name, measure_model, directory, forget, retain)
    if not options.no_baselines:
        for learning_rates in LEARNING_RATES:
            for method, learning_rate in learning_rates.items():
                arguments = (method, learning_rate, base, forget, retain, results.values)
                results.get(f"{method} at {learning_rate:g}", measure_baseline, *arguments)
    return {name: summarize_scores(scores, results.values["retrained"]) for name, scores in results.values.items()}


def summarize_scores(scores, retrained):
    """Forget quality is the p-value of a Kolmogorov-Smirnov test between the two models' truth ratios."""
    if not isinstance(scores, dict) or "retain" not in scores:
        return scores
    return scores["retain"] | {
        "forget_probability": scores["forget"]["probability"],
        "forget_quality": ks_2samp(scores["forget"]["truth_ratios"], retrained["forget"]["truth_ratios"]).pvalue,
        "relative_utility": scores["retain"]["utility"] / retrained["retain"]["utility"],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tofu", type=Path, help="a directory with forget10_perturbed.json and retain_perturbed.json")
    parser.add_argument("--development", action="store_true", help="erase the author that development used")
    parser.add_argument("--no-baselines", action="store_true")
    parser.add_argument("--models", type=Path, default=ROOT / "out" / "tofu-models", help="trained if they are missing")
    parser.add_argument("--output", type=Path, default=ROOT / "out" / "tofu")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    print(json.dumps(run_benchmark(arguments), indent=1))
