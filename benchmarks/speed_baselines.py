"""A LoRA step, batched generation and multiple-choice scoring, beside PEFT, transformers' `generate` and lm-eval.

    OMP_NUM_THREADS=1 python benchmarks/speed_baselines.py --arc ARC-Easy-Dev.jsonl --mmlu MMLU_DIRECTORY

Both sides run the same fp32 model on the same items in one process. A baseline gets all items in one batch and its own
key-value cache, and lm-eval gets its fastest batch size. Times are process CPU time, after a warm-up.
"""

import argparse
import json
import time
import timeit
from pathlib import Path

import torch
from choices import TimedHarnessModel, compare_scoring
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from patchkit.checkpoint.resolve import resolve_model
from patchkit.data.multiple_choice import read_multiple_choice
from patchkit.evaluation.metrics.multiple_choice import read_builtin_multiple_choice
from patchkit.evaluation.metrics.perplexity import read_builtin_text
from patchkit.evaluation.prompts import Prompt
from patchkit.runtime.generation import generate_tokens
from patchkit.runtime.loading import load_language_model
from patchkit.runtime.scoring import compute_target_log_probs
from patchkit.runtime.tokens import encode_passages
from patchkit.training.lora import attach_lora_adapter, select_projections

RANK = 8
ALPHA = 16
CHAT_BATCH_SIZE = 16
TEXT_BATCH_SIZE = 8
PROMPT_COUNT = 32
NEW_TOKENS = 48
IGNORED_LABEL = -100


def measure_seconds(function, repeats):
    return min(timeit.repeat(function, timer=time.process_time, number=1, repeat=repeats))


def summarize_times(patchkit_seconds, baseline_seconds):
    return {
        "patchkit_seconds": round(patchkit_seconds, 2),
        "baseline_seconds": round(baseline_seconds, 2),
        "speed_up": round(baseline_seconds / patchkit_seconds, 2),
    }


def measure_training(parameters, compute_loss):
    """Return the seconds of the faster of two AdamW steps, and the loss before the first."""
    optimizer = torch.optim.AdamW(parameters, fused=True)
    losses = []

    def run_step():
        loss = compute_loss()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    return measure_seconds(run_step, repeats=2), losses[0]


def compare_training(lm, stock_model, samples):
    """Adapt every linear layer of the blocks, with the mean loss on the targets of `samples`."""
    with attach_lora_adapter(lm, select_projections(lm, None), RANK, ALPHA, 0) as adapter:
        seconds, loss = measure_training(adapter.parameters, lambda: -compute_target_log_probs(lm, samples).mean())

    model = get_peft_model(stock_model, LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear"))
    token_ids = pad_sequence([torch.tensor(sample.tokens) for sample in samples], batch_first=True)
    labels = [torch.tensor((IGNORED_LABEL,) * sample.start + sample.targets) for sample in samples]
    labels = pad_sequence(labels, batch_first=True, padding_value=IGNORED_LABEL)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # Padding is on the right, so the causal kernel needs no mask.
    peft_seconds, peft_loss = measure_training(
        parameters, lambda: model(input_ids=token_ids, labels=labels, use_cache=False).loss
    )
    model.unload()
    return summarize_times(seconds, peft_seconds) | {"loss_difference": abs(loss - peft_loss)}


def compare_generation(lm, stock_model, prompts):
    pad_token = lm.tokenizer.eos_token_id
    rows = [torch.tensor(prompt) for prompt in prompts]
    token_ids = pad_sequence(rows, batch_first=True, padding_value=pad_token, padding_side="left")
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
    results = {}

    def run_patchkit():
        results["patchkit"] = [continuation.tokens for continuation in generate_tokens(lm, prompts, NEW_TOKENS)]

    def run_transformers():
        output = stock_model.generate(
            token_ids, attention_mask=mask, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=pad_token
        )
        rows = output[:, token_ids.shape[1] :].tolist()
        results["transformers"] = [row[: row.index(pad_token)] if pad_token in row else row for row in rows]

    # Patchkit's time includes packing its weights, which later calls would not repeat.
    times = summarize_times(measure_seconds(run_patchkit, repeats=1), measure_seconds(run_transformers, repeats=1))
    equal_count = sum(first == second for first, second in zip(*results.values(), strict=True))
    return times | {"replies": len(prompts), "equal_replies": equal_count}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--arc", type=Path)
    parser.add_argument("--mmlu", type=Path, help="The directory of SUBJECT_test.csv files")
    parser.add_argument("--items", type=int, default=20, help="The number of items of each multiple-choice set")
    options = parser.parse_args()

    checkpoint = resolve_model(options.model)
    lm = load_language_model(checkpoint, device="cpu", dtype="float32")
    stock_model = AutoModelForCausalLM.from_pretrained(checkpoint.directory, dtype=torch.float32)
    with torch.no_grad():
        stock_model(torch.tensor([[0, 1]]))

    def report(name, result):
        print(name, json.dumps(result, default=float), flush=True)

    items = read_builtin_multiple_choice()[:PROMPT_COUNT]
    prompts = [Prompt(item.question, is_request=True) for item in items]
    answers = [
        prompt.encode_answer(lm, item.options[item.correct]) for prompt, item in zip(prompts, items, strict=True)
    ]
    passages = encode_passages(lm, [record.text for record in read_builtin_text()])
    report("LoRA step, questions", compare_training(lm, stock_model, answers[:CHAT_BATCH_SIZE]))
    report("LoRA step, passages", compare_training(lm, stock_model, passages[:TEXT_BATCH_SIZE]))
    report("Generation", compare_generation(lm, stock_model, [prompt.encode(lm) for prompt in prompts]))

    harness_model = TimedHarnessModel(stock_model, tokenizer=lm.tokenizer)
    item_sets = {}
    if options.arc:
        item_sets["ARC"] = read_multiple_choice(options.arc)
    if options.mmlu:
        files = sorted(options.mmlu.glob("*_test.csv"))
        item_sets["MMLU"] = [item for file in files for item in read_multiple_choice(file)]
    for name, choice_items in item_sets.items():
        report(name, compare_scoring(lm, harness_model, choice_items[: options.items], batch_sizes=[4, 16]))


if __name__ == "__main__":
    main()
