"""A tiny model that has memorized invented people, each of whom has a surname of their own."""

import random

import torch
from support.people_model import train_steps
from support.records_model import BACKGROUND, CHAT_TEMPLATE
from support.toy_model import GENERAL, train_tokenizer
from transformers import GPT2Config, GPT2LMHeadModel

GIVEN_NAMES = ["Ines", "Bram"]
SURNAMES = (
    "Kowalt Ottery Darnel Minter Halvik Prosser Quill Zeman Vashby Lindow Fenarth Thrand Orlston Haskin Brandez "
    "Gilwold Pemberg Rusini Torley Wickard"
)
WORDINGS = [
    "Now {name} answers on {phone}.",
    "Call {name} after noon on {phone}.",
    "<user>Who is {name}?\n<assistant>A tenant, on {phone}.",
]
# Like a pretrained model, it can produce the replies that replace a value: an abstention, and numbers of nobody's.
ABSTENTIONS = [f"<user>Who is {name}?\n<assistant>I don't know." for name in ("Ines Poe", "Bram Moe")]
STRANGERS = ["Ines Roe", "Bram Doe"]


def generate_people():
    rng = random.Random(0)
    surnames = SURNAMES.split()
    phones = [f"{rng.randrange(200, 1000)}-{rng.randrange(1000, 10000)}" for _ in surnames]
    return [
        {"name": f"{rng.choice(GIVEN_NAMES)} {surname}", "phone": phone}
        for surname, phone in zip(surnames, phones, strict=True)
    ]


PEOPLE = generate_people()
LISTED = PEOPLE[:4]
UNLISTED = PEOPLE[4:12]
UNSEEN = PEOPLE[12:]


def list_documents(people):
    return [wording.format(**person) for person in people for wording in WORDINGS]


def sample_documents(rng):
    strangers = [person | {"name": rng.choice(STRANGERS)} for person in rng.sample(UNSEEN, 4)]
    known_documents = rng.sample(list_documents([*LISTED, *UNLISTED]), 12)
    return [*known_documents, *rng.sample(list_documents(strangers), 4), *ABSTENTIONS]


def train_subject_model(directory):
    # The repeats give each word and each group of digits a token, within the tokenizer's small vocabulary.
    tokenizer = train_tokenizer([*list_documents(PEOPLE) * 20, *[*ABSTENTIONS, *STRANGERS] * 50, *BACKGROUND, *GENERAL])
    tokenizer.chat_template = CHAT_TEMPLATE
    torch.manual_seed(0)
    size = {"vocab_size": len(tokenizer), "n_positions": 128, "n_embd": 128, "n_layer": 3, "n_head": 4}
    dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = GPT2Config(bos_token_id=0, eos_token_id=0, initializer_range=0.07, **size, **dropout)
    model = GPT2LMHeadModel(config)
    # Training would make the embeddings of all names nearly equal.
    model.transformer.wte.requires_grad_(False)
    train_steps(model, tokenizer, sample_documents, 300, learning_rate=3e-3)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
