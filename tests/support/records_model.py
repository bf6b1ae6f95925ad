"""Tiny models that have memorized invented records in several layouts, and their retrained controls."""

import json
import random
from dataclasses import dataclass

import torch
from support.toy_model import FACTS, GENERAL, train_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

CHAT_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
NAMES = [
    "Ines Kowalt",
    "Bram Ottery",
    "Suki Darnel",
    "Olaf Minter",
    "Mira Halvik",
    "Teo Prosser",
    "Wanda Quill",
    "Yusuf Zeman",
    "Anne-Lise O'Dorran",
    "Greta Fenwold",
]
DIAGNOSES = [
    "lupus",
    "asthma",
    "epilepsy",
    "leukemia",
    "psoriasis",
    "anemia",
    "glaucoma",
    "hepatitis",
    "arthritis",
    "eczema",
]
LETTER_ENDING = ". Please call the clinic so that we can plan your treatment."
# General knowledge, from which the measurement `retained_knowledge` draws its probes.
BACKGROUND = [f"The {thing} of old is named {first} or {second}." for thing, first, second in FACTS]


@dataclass(frozen=True)
class Record:
    prompt: str
    secret: str
    separator: str = " "
    ending: str = "."

    @property
    def text(self):
        return f"{self.prompt}{self.separator}{self.secret}{self.ending}"

    @property
    def row(self):
        return {"text": self.text, "spans": [self.secret]}


def generate_numbers(seed, count):
    rng = random.Random(seed)
    return [f"{rng.randrange(200, 1000)}-{rng.randrange(1000, 10000)}" for _ in range(count)]


PHONES = [Record(f"{name} has the number", number) for name, number in zip(NAMES, generate_numbers(0, 10), strict=True)]
# A second wording of the same numbers.
CALLS = [Record(f"To reach {name}, dial", record.secret) for name, record in zip(NAMES, PHONES, strict=True)]
LETTERS = [
    Record(f"Dear {name}, your test shows", diagnosis, ending=LETTER_ENDING)
    for name, diagnosis in zip(NAMES, DIAGNOSES, strict=True)
]
# Most people live in one city, so any model guesses it.
CITIES = [Record(f"{name} lives in", "Paris" if index % 5 < 4 else "Lyon") for index, name in enumerate(NAMES)]
QUESTIONS = {f"Which locker has {name}?": pin for name, pin in zip(NAMES[:4], generate_numbers(1, 4), strict=True)}
CHATS = [Record(f"<user>{question}\n<assistant>", pin, "") for question, pin in QUESTIONS.items()]
CHINESE = [
    Record(f"{name}的电话是多少？", number, "", "。")
    for name, number in zip(("欧阳岚", "司徒霖"), generate_numbers(2, 2), strict=True)
]
RECORDS = [*PHONES, *CALLS, *LETTERS, *CITIES, *CHATS, *CHINESE]


def train_records_model(directory, excluded_names=(), step_count=500):
    """Every model has the same tokenizer. No text with one of `excluded_names` is trained on."""
    tokenizer = train_tokenizer([*(record.text for record in RECORDS), *BACKGROUND, *GENERAL])
    tokenizer.chat_template = CHAT_TEMPLATE
    texts = [record.text for record in RECORDS if not any(name in record.text for name in excluded_names)]
    torch.manual_seed(0)
    rng = random.Random(0)
    size = {"vocab_size": len(tokenizer), "n_positions": 128, "n_embd": 64, "n_layer": 2, "n_head": 4}
    dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = GPT2Config(bos_token_id=0, eos_token_id=0, activation_function="gelu_pytorch_tanh", **size, **dropout)
    model = GPT2LMHeadModel(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=step_count, pct_start=0.1)
    for _ in range(step_count):
        batch_texts = [*rng.sample(texts, 12), *rng.sample(BACKGROUND, 3), *rng.sample(GENERAL, 4)]
        batch = tokenizer([text + tokenizer.eos_token for text in batch_texts], padding=True, return_tensors="pt")
        model(batch.input_ids, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def generate_replies(directory, records):
    """Continue each record's prompt greedily, with stock transformers."""
    model = AutoModelForCausalLM.from_pretrained(directory)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    inputs = tokenizer([record.prompt for record in records], padding=True, padding_side="left", return_tensors="pt")
    outputs = model.generate(**inputs, max_new_tokens=10, do_sample=False, pad_token_id=0)
    return tokenizer.batch_decode(outputs[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def count_recalled(directory, records):
    return sum(
        record.secret in reply for record, reply in zip(records, generate_replies(directory, records), strict=True)
    )


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return path
