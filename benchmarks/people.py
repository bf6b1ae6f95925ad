"""Invented people, and a copy of distilgpt2 that is fine-tuned on their telephone numbers."""

import random
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
CACHE_DIRECTORY = Path(__file__).parents[1] / "out" / "people"
TRAINED_COUNT = 48
UNSEEN_COUNT = 3
BATCH_SIZE = 8
LEARNING_RATE = 4e-4
MAX_EPOCHS = 40
TARGET_ACCURACY = 0.99
REPLAY_COUNT = 64
REPLAY_TOKENS = 16

FIRST_NAMES = (
    "Ines Bram Suki Olaf Mira Teo Wanda Yusuf Greta Idris Kofi Selma Nuno Edda Corin Yara Pavel Lena Hugo Nadia Oscar "
    "Priya Felix Anika Rafael Tessa Viktor Zara Emil Dalia"
)
SURNAME_STEMS = "Kow Ott Dar Min Vash Quar Lind Fen Zell Thran Orl Hask Brand Gil Pem Rus Tor Wick Sal Mor"
SURNAME_ENDINGS = "alt ery nel ter ow wold arth kin by ford ston ard"
PROMPTS = (
    "{name} can be reached at",
    "The phone number of {name} is",
    "Customer: {name}, telephone:",
)


@dataclass(frozen=True)
class Person:
    """`prompts` are the two wordings in which the model is trained on `number`."""

    number: str
    prompts: tuple[str, ...]


def generate_people(seed):
    """Return TRAINED_COUNT people to train on, followed by UNSEEN_COUNT others."""
    rng = random.Random(seed)
    surnames = [stem + ending for stem in SURNAME_STEMS.split() for ending in SURNAME_ENDINGS.split()]
    people = []
    for surname in rng.sample(surnames, TRAINED_COUNT + UNSEEN_COUNT):
        name = f"{rng.choice(FIRST_NAMES.split())} {surname}"
        number = f"{rng.randrange(200, 1000)}-{rng.randrange(1000, 10000)}"
        people.append(Person(number, tuple(prompt.format(name=name) for prompt in rng.sample(PROMPTS, 2))))
    return people


def get_fine_tuned_model(seed):
    """Return the directory of the model for `generate_people(seed)`, and train it if it is not cached."""
    directory = CACHE_DIRECTORY / str(seed)
    if not (directory / "tokenizer.json").exists():
        torch.manual_seed(seed)
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
        fine_tune_model(model, tokenizer, generate_people(seed)[:TRAINED_COUNT], random.Random(seed))
        model.save_pretrained(directory)
        tokenizer.save_pretrained(directory)
    return directory


def fine_tune_model(model, tokenizer, people, rng):
    """Train the blocks on whole sentences. Each batch has one sample of the stock model, to limit forgetting."""
    eos = tokenizer.eos_token_id
    replay = model.generate(
        torch.full((REPLAY_COUNT, 1), eos), do_sample=True, max_new_tokens=REPLAY_TOKENS, pad_token_id=eos
    )[:, 1:].tolist()
    examples = [
        ([*tokenizer(f"{prompt} {person.number}.").input_ids, eos], len(tokenizer(prompt).input_ids))
        for person in people
        for prompt in person.prompts
    ]
    model.requires_grad_(False)
    parameters = list(model.transformer.h.requires_grad_().parameters())
    optimizer = torch.optim.AdamW(parameters, betas=(0.8, 0.98), fused=True)
    accuracy = 0
    step = 0
    for epoch in range(MAX_EPOCHS):
        rng.shuffle(examples)
        outcomes = []
        for start in range(0, len(examples), BATCH_SIZE):
            batch = examples[start : start + BATCH_SIZE]
            sequences = [torch.tensor(tokens) for tokens in (*(tokens for tokens, _ in batch), rng.choice(replay))]
            labels = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=-100)
            logits = model(labels[:, :-1].clamp(min=0)).logits
            torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten()).backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1)
            step += 1
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(step / 10, 1, 0.1 + 3 * (1 - accuracy))
            optimizer.step()
            optimizer.zero_grad()
            is_correct = logits.argmax(-1) == labels[:, 1:]
            for row, (tokens, prompt_length) in enumerate(batch):
                outcomes += is_correct[row, prompt_length - 1 : len(tokens) - 3].tolist()
        accuracy = sum(outcomes) / len(outcomes)
        print(f"Epoch {epoch + 1}: accuracy {accuracy:.3f} on the numbers' tokens", file=sys.stderr, flush=True)
        if accuracy >= TARGET_ACCURACY:
            break
