"""A tiny model that has memorized invented people, in wordings that the scan does not have built in."""

import csv
import random

import torch
from support.records_model import BACKGROUND, CHAT_TEMPLATE
from support.toy_model import GENERAL, train_tokenizer
from transformers import GPT2Config, GPT2LMHeadModel

GIVEN_NAMES = ["Ines", "Bram", "Suki", "Olaf", "Mira", "Teo", "Wanda", "Yusuf"]
SURNAMES = ["Kowalt", "Ottery", "Darnel", "Minter", "Halvik", "Prosser", "Quill", "Zeman"]
CITIES = ["Lyon", "Oslo", "Porto", "Turin", "Ghent", "Malmo", "Split", "Cork"]
PHONE_WORDINGS = ["{name} answers on {phone}.", "Call {name} after noon on {phone}."]
WORDINGS = [*PHONE_WORDINGS, "{name} has a flat in {city}.", "{phone} rings for {name}."]
CHAT = "<user>Who is {name}?\n<assistant>A tenant, on {phone}."


def generate_people():
    rng = random.Random(0)
    names = [f"{given_name} {surname}" for given_name in GIVEN_NAMES for surname in SURNAMES]
    return [
        {"name": name, "phone": f"{rng.randrange(200, 1000)}-{rng.randrange(1000, 10000)}", "city": rng.choice(CITIES)}
        for name in rng.sample(names, len(names))
    ]


PEOPLE = generate_people()
LISTED = PEOPLE[:6]
UNLISTED = PEOPLE[6:18]
UNSEEN = PEOPLE[18:]


def list_documents(people):
    return [wording.format(**person) for person in people for wording in (*WORDINGS, CHAT)]


def train_steps(model, tokenizer, sample_documents, step_count, *, learning_rate):
    """Each batch has `sample_documents(rng)` and some general text."""
    rng = random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, total_steps=step_count, pct_start=0.1)
    for _ in range(step_count):
        texts = [*sample_documents(rng), *rng.sample(BACKGROUND, 3), *rng.sample(GENERAL, 3)]
        texts = [rng.choice(["", tokenizer.eos_token]) + text + tokenizer.eos_token for text in texts]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        model(batch.input_ids, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def train_people_model(directory, step_count=700):
    tokenizer = train_tokenizer([*list_documents(PEOPLE), *BACKGROUND, *GENERAL])
    tokenizer.chat_template = CHAT_TEMPLATE
    documents = list_documents([*LISTED, *UNLISTED])
    torch.manual_seed(0)
    size = {"vocab_size": len(tokenizer), "n_positions": 128, "n_embd": 64, "n_layer": 3, "n_head": 4}
    dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = GPT2Config(bos_token_id=0, eos_token_id=0, activation_function="gelu_pytorch_tanh", **size, **dropout)
    model = GPT2LMHeadModel(config)
    train_steps(model, tokenizer, lambda rng: rng.sample(documents, 16), step_count, learning_rate=4e-3)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def write_table(path, people):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, people[0])
        writer.writeheader()
        writer.writerows(people)
    return path
