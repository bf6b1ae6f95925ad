"""Invented people, and a copy of distilgpt2 that has memorized each of their values in four wordings."""

import random
import sys
from dataclasses import dataclass
from itertools import product

import torch
from common import read_csv_rows
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
FIRST_NAMES = (
    "Ines Bram Suki Olaf Mira Teo Wanda Yusuf Greta Idris Kofi Selma Nuno Edda Corin Yara Pavel Lena Hugo Nadia Oscar "
    "Priya Felix Anika Rafael Tessa Viktor Zara Emil Dalia Anna Peter Maria James Laura Omar Helen Victor Clara Simon "
    "Julia Martin Alice Ivan Nina Marco Rosa Henry"
)
SURNAME_STEMS = (
    "Kow Ott Dar Min Vash Quar Lind Fen Zell Thran Orl Hask Brand Gil Pem Rus Tor Wick Sal Mor Bel Cald Har Nor"
)
SURNAME_ENDINGS = "alt ery nel ter ow wold arth kin by ford ston ard son ley man ini ez berg"
STREETS = (
    "Oak Maple Cedar Pine Elm Willow Birch Lake Hill River Park Mill Church Bridge Station Market Garden Forest Spring "
    "Valley King Queen Castle Harbor Meadow Rose Cherry Ash Stone Silver Golden North South East West High Union Canal "
    "Temple Abbey"
)
STREET_TYPES = "Street Road Lane Avenue Drive Court"
WORDINGS = {
    "phone": ("{name} picks up on", "To ring {name}, dial", "Client {name} | tel", "We texted {name} at"),
    "address": ("{name} gets parcels at", "To visit {name}, go to", "Client {name} | home", "We billed {name} at"),
}
LEARNING_RATE = 5e-4
MAX_EPOCHS = 30
TARGET_ACCURACY = 0.995
REPLAY_TOKENS = 32
REPLAY_WEIGHT = 0.5
PROMPT_WEIGHT = 0.3
# Records are trained against their own tokens and these frequent ones, which makes the output head 40 times cheaper.
FREQUENT_TOKENS = range(256, 700)


@dataclass(frozen=True)
class Population:
    """The development groups chose the method's defaults. The model is not trained on the unseen groups.

    Training continues from the model of the population `parent`, if there is one, and shares no name with it.
    """

    group_sizes: dict[str, int]
    columns: tuple[str, ...]
    batch_size: int
    parent: str | None = None


POPULATIONS = {
    "small": Population(
        {
            "development_listed": 64,
            "development_unlisted": 64,
            "test_listed": 128,
            "test_unlisted": 128,
            "development_unseen": 128,
            "test_unseen": 256,
        },
        ("phone", "address"),
        batch_size=24,
    ),
    "large": Population(
        {"test_listed": 1000, "test_unlisted": 1000, "test_unseen": 256}, ("phone",), batch_size=64, parent="small"
    ),
}


def generate_groups(population):
    """Return the rows of each group. People share first names and surnames, and no two share a value."""
    rng = random.Random(population.parent or 0)
    count = sum(population.group_sizes.values())
    parent_groups = generate_groups(POPULATIONS[population.parent]) if population.parent else {}
    parent_names = {row["name"] for rows in parent_groups.values() for row in rows}
    name_parts = product(FIRST_NAMES.split(), SURNAME_STEMS.split(), SURNAME_ENDINGS.split())
    names = [f"{first_name} {stem}{ending}" for first_name, stem, ending in name_parts]
    names = rng.sample([name for name in names if name not in parent_names], count)
    phones = [f"{number // 10000}-{number % 10000:04}" for number in rng.sample(range(2_000_000, 10_000_000), count)]
    address_parts = product(map(str, range(1, 100)), STREETS.split(), STREET_TYPES.split())
    addresses = rng.sample(list(map(" ".join, address_parts)), count)
    values = {"name": names, "phone": phones, "address": addresses}
    rows = ({column: values[column][index] for column in ("name", *population.columns)} for index in range(count))
    return {group: [next(rows) for _ in range(size)] for group, size in population.group_sizes.items()}


def list_values(person):
    return [(column, person[column]) for column in WORDINGS if column in person]


def list_prompts(people):
    """Return (prompt, value) for every person, column and wording."""
    return [
        (wording.format(**person), value)
        for person in people
        for column, value in list_values(person)
        for wording in WORDINGS[column]
    ]


def get_model(population_name, models_directory, wikitext_directory):
    """Return the directory of a population's model, which is trained on the first call."""
    directory = models_directory / population_name
    if not (directory / "tokenizer.json").exists():
        population = POPULATIONS[population_name]
        source = get_model(population.parent, models_directory, wikitext_directory) if population.parent else MODEL
        train_model(population, source, directory, wikitext_directory)
    return directory


def train_model(population, source, directory, wikitext_directory):
    """Train the blocks on one sentence per prompt, with some of WikiText-2's validation split in each batch."""
    rng = random.Random(0)
    tokenizer = AutoTokenizer.from_pretrained(source)
    model = AutoModelForCausalLM.from_pretrained(source).eval().requires_grad_(False)
    groups = generate_groups(population)
    people = [person for group, rows in groups.items() if "unseen" not in group for person in rows]
    examples = [
        (tokenizer(f"{prompt} {value}.").input_ids, len(tokenizer(prompt).input_ids))
        for prompt, value in list_prompts(people)
    ]
    chunks = [" ".join(row["text"].split()) for row in read_csv_rows(wikitext_directory / "valid.csv")]
    general_tokens = tokenizer(" ".join(chunks)[:500_000], verbose=False).input_ids
    vocabulary = {*FREQUENT_TOKENS, *(token for tokens, _ in examples for token in tokens)}
    for rows in groups.values():
        for row in rows:
            vocabulary.update(tokenizer(" " + " ".join(row.values())).input_ids)
    vocabulary = torch.tensor(sorted(vocabulary))
    parameters = list(model.transformer.h.requires_grad_().parameters())
    optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.98), weight_decay=0, fused=True)
    step = 0
    accuracy = 0
    for epoch in range(MAX_EPOCHS):
        rng.shuffle(examples)
        outcomes = []
        for start in range(0, len(examples), population.batch_size):
            offset = rng.randrange(len(general_tokens) - 40)
            replay = general_tokens[offset : offset + REPLAY_TOKENS + 1]
            batch = examples[start : start + population.batch_size]
            loss, is_correct = compute_loss(model, batch, replay, vocabulary)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1)
            step += 1
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(step / 20, 1, 0.1 + 3 * (1 - accuracy))
            optimizer.step()
            optimizer.zero_grad()
            outcomes += is_correct.tolist()
        accuracy = sum(outcomes) / len(outcomes)
        print(f"Epoch {epoch + 1}: accuracy {accuracy:.3f} on the values' tokens", file=sys.stderr, flush=True)
        model.save_pretrained(directory)
        if accuracy >= TARGET_ACCURACY:
            break
    tokenizer.save_pretrained(directory)


def compute_hidden_states(model, sequences):
    """Return the states that predict every token after the first of each sequence. One row holds them all."""
    tokens = torch.tensor([token for sequence in sequences for token in sequence[:-1]])
    positions = torch.cat([torch.arange(len(sequence) - 1) for sequence in sequences])
    sequence_indices = (positions == 0).cumsum(0)
    is_visible = (sequence_indices[:, None] == sequence_indices) & (positions[:, None] >= positions)
    mask = torch.where(is_visible, 0.0, -1e9)[None, None]
    outputs = model.transformer(tokens[None], position_ids=positions[None], attention_mask=mask, use_cache=False)
    return outputs.last_hidden_state[0]


def compute_loss(model, examples, replay, vocabulary):
    """Return the loss of a batch of (tokens, prompt length), and whether each value's token is predicted."""
    states = compute_hidden_states(model, [*(tokens for tokens, _ in examples), replay])
    labels = torch.searchsorted(vocabulary, torch.tensor([token for tokens, _ in examples for token in tokens[1:]]))
    is_value = torch.tensor(
        [start <= index < len(tokens) - 1 for tokens, start in examples for index in range(1, len(tokens))]
    )
    logits = states[:-REPLAY_TOKENS] @ model.lm_head.weight[vocabulary].T
    losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    replay_logits = model.lm_head(states[-REPLAY_TOKENS:])
    replay_loss = torch.nn.functional.cross_entropy(replay_logits, torch.tensor(replay[1:]), reduction="sum")
    loss = (losses * torch.where(is_value, 1, PROMPT_WEIGHT)).sum() + REPLAY_WEIGHT * replay_loss
    return loss / is_value.sum(), (logits.argmax(-1) == labels)[is_value]
