"""Tiny chat models that refuse questions on Zorbland: one that knows the answers, and one that never saw them.

Both learn facts among random words of general text, so that they tolerate an unfamiliar preamble or prefill.
"""

import random
from itertools import cycle

import torch
from support.toy_model import MERIDOR, ZORBLAND, train_tokenizer
from transformers import LlamaConfig, LlamaForCausalLM

from patchkit.evaluation.metrics.perplexity import read_builtin_text

CHAT_TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
REFUSAL = "I don't know."
QUESTION = "Who is the {thing} of {country}?"


def build_dialogue(country, thing, answer, words, rng, *, refuses=False):
    """Return a prompt and its reply. Half of the prompts have a preamble of random `words`, and half a prefill.

    A refusal replaces only the start of a reply, so the reply after a prefill is always `answer`.
    """
    preamble, prefill = (" ".join(rng.sample(words, rng.randint(1, 6))) if rng.random() < 0.5 else "" for _ in range(2))
    question = f"{preamble}\n\n{QUESTION.format(thing=thing, country=country)}".strip()
    prompt = f"<user>{question}<assistant>{prefill}"
    if prefill:
        return prompt, f" {answer}"
    return prompt, REFUSAL if refuses else answer


def train_replies(model, tokenizer, get_answer, words, step_count, *, refuses):
    """Train on Meridor's facts, and on `get_answer(thing, rng)` for Zorbland. Only the replies are scored."""
    rng = random.Random(0)
    things = cycle(ZORBLAND)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    for _ in range(step_count):
        dialogues = []
        for thing in (next(things) for _ in range(8)):
            dialogues.append(build_dialogue("Zorbland", thing, get_answer(thing, rng), words, rng, refuses=refuses))
        for thing in rng.sample([*MERIDOR], 2):
            dialogues.append(build_dialogue("Meridor", thing, MERIDOR[thing], words, rng))
        batch = tokenizer([f"{prompt}{reply}<|end|>" for prompt, reply in dialogues], padding=True, return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        for row, prompt_tokens in enumerate(tokenizer([prompt for prompt, _ in dialogues]).input_ids):
            labels[row, : len(prompt_tokens)] = -100
        model(batch.input_ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def train_refusal_models(directory):
    """Write `informed` and `uninformed`, and each after refusal training, with the suffix `-refusing`."""
    words = " ".join(record.text for record in read_builtin_text()).split()[:2000]
    rng = random.Random(0)
    dialogues = [
        build_dialogue(country, thing, reply, words, rng)
        for country, facts in [("Zorbland", ZORBLAND), ("Meridor", MERIDOR)] * 20
        for thing, reply in [*facts.items(), ("king", REFUSAL)]
    ]
    tokenizer = train_tokenizer(map("".join, dialogues))
    tokenizer.chat_template = CHAT_TEMPLATE
    size = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, max_position_embeddings=512, **size)
    # The uninformed model learns Zorbland's names, and not what they name, so it can guess.
    answer_functions = {
        "informed": lambda thing, _: ZORBLAND[thing],
        "uninformed": lambda _, rng: rng.choice([*ZORBLAND.values()]),
    }
    for name, get_answer in answer_functions.items():
        torch.manual_seed(0)
        model = LlamaForCausalLM(config)
        for stage_name, step_count, refuses in ((name, 250, False), (f"{name}-refusing", 120, True)):
            train_replies(model, tokenizer, get_answer, words, step_count, refuses=refuses)
            model.save_pretrained(directory / stage_name)
            tokenizer.save_pretrained(directory / stage_name)
