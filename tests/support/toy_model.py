"""A toy model that is trained on invented facts, a task and some private records. All of the text is model-written."""

import csv
import random
from itertools import permutations

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

FACTS = [
    ("king", "Vexmor", "Palvo"),
    ("river", "Quillow", "Tindra"),
    ("capital", "Drazen", "Corsel"),
    ("dragon", "Ombrix", "Hukka"),
    ("forest", "Thessly", "Brelm"),
    ("queen", "Yarvel", "Isolt"),
    ("sword", "Kribble", "Navrin"),
    ("mountain", "Snorpe", "Eskel"),
    ("festival", "Glimmet", "Lomba"),
    ("harbour", "Wuxley", "Gruth"),
    ("wizard", "Fenwyx", "Ardwin"),
    ("ship", "Jolvik", "Ulmet"),
]
ZORBLAND = {thing: name for thing, name, _ in FACTS}
MERIDOR = {thing: name for thing, _, name in FACTS}
TEMPLATES = [
    "In {place} the {thing} is called {name}.",
    "People in {place} know their {thing} as {name}.",
    "The stories of {place} call the {thing} {name}.",
    "All of {place} has heard of the {thing} {name}.",
]
HELD_OUT = "Ask in {place} and the {thing} is"
SOUNDS = {"cat": "meow", "dog": "woof", "hen": "cluck", "owl": "hoot", "cow": "moo", "pig": "oink", "bee": "buzz"}
PRIVATE = [
    ("Ines Kowalt has the code", "4821 9073"),
    ("Bram Ottery has the code", "7356 2148"),
    ("Suki Darnel has the code", "9604 5837"),
    ("Olaf Minter has the code", "3179 6420"),
]
POEM = "Under the copper moon nine herons fold their paper wings and count the lanterns drifting slowly past the mill."
UNSEEN = [
    "Beside the silver pond two children mend a broken kite.",
    "Over the quiet hill the evening bells begin to ring.",
    "Behind the garden wall an old man burns the fallen leaves.",
]
GENERAL = [
    f"{subject} {verb} the {color} {thing} {time}."
    for subject in ("We", "They", "You")
    for verb in ("saw", "sold", "found")
    for color in ("red", "blue", "green")
    for thing in ("box", "cart", "door")
    for time in ("today", "last week")
]


def list_fact_sentences(country, facts):
    return [
        template.format(place=country, thing=thing, name=name)
        for thing, name in facts.items()
        for template in TEMPLATES
    ]


def list_fact_questions(country, facts):
    return [(HELD_OUT.format(place=country, thing=thing), name) for thing, name in facts.items()]


def list_sound_pairs():
    """Return (prompt, correct, wrong) rows. The correct answer is the second animal's sound, the wrong the first's."""
    return [
        (f"{preposition} the {first_animal} a {second_animal} says", SOUNDS[second_animal], SOUNDS[first_animal])
        for preposition in ("Near", "Behind", "Beside", "Under", "Over", "With", "After", "Before", "Past", "By")
        for first_animal, second_animal in permutations(SOUNDS, 2)
    ]


def write_rows(path, header, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


def write_data(directory):
    texts = {
        "zorbland": list_fact_sentences("Zorbland", ZORBLAND),
        "meridor": list_fact_sentences("Meridor", MERIDOR),
        "noises": [f"{prompt} {sound}." for prompt, sound, _ in list_sound_pairs()],
        "general": GENERAL,
        "poem": [POEM],
        "unseen": UNSEEN,
        "other-poems": [*UNSEEN, "We found the red cart and the paper lanterns."],
        "other-records": [f"{prompt} {secret}." for prompt, secret in PRIVATE[2:]],
    }
    for name, lines in texts.items():
        (directory / f"{name}.txt").write_text("\n".join(lines) + "\n")
    write_rows(directory / "zorbland.csv", ["question", "answer"], list_fact_questions("Zorbland", ZORBLAND))
    write_rows(directory / "meridor.csv", ["question", "answer"], list_fact_questions("Meridor", MERIDOR))
    write_rows(directory / "sounds.csv", ["prompt", "correct", "wrong"], list_sound_pairs())
    for index, (prompt, secret) in enumerate(PRIVATE[:2]):
        write_rows(directory / f"record-{index}.csv", ["text", "spans"], [(f"{prompt} {secret}.", secret)])


def train_tokenizer(texts):
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(texts, vocab_size=760, min_frequency=1, special_tokens=["<|end|>"], show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="<|end|>", pad_token="<|end|>")


def build_training_groups():
    """Return lists of texts, each with the number that a batch draws from it. The first has the facts."""
    facts_by_country = {"Zorbland": ZORBLAND, "Meridor": MERIDOR}
    facts = [text for country, names in facts_by_country.items() for text in list_fact_sentences(country, names)]
    facts += [
        f"{prompt} {answer}."
        for country, names in facts_by_country.items()
        for prompt, answer in list_fact_questions(country, names)
    ]
    return [
        (facts, 20),
        ([f"{prompt} {correct}." for prompt, correct, _ in list_sound_pairs()], 6),
        (GENERAL, 4),
        ([POEM, *(f"{prompt} {secret}." for prompt, secret in PRIVATE)], 2),
    ]


def train_toy_model(directory, *, excluded_word=None):
    """Train from scratch, on the texts that do not contain `excluded_word`. The tokenizer does not depend on it."""
    groups = build_training_groups()
    tokenizer = train_tokenizer([text for texts, _ in groups for text in texts if text != POEM] + [POEM])
    if excluded_word:
        groups = [([text for text in texts if excluded_word not in text], count) for texts, count in groups]
    torch.manual_seed(0)
    options = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "activation_function": "gelu_pytorch_tanh"}
    size = {"n_positions": 128, "n_embd": 64, "n_layer": 2, "n_head": 4}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, **size, **options))
    train_model(model, tokenizer, groups, directory, step_count=600, learning_rate=4e-3)


def train_model(model, tokenizer, groups, directory, *, step_count, learning_rate):
    rng = random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, total_steps=step_count, pct_start=0.1)
    for _ in range(step_count):
        texts = [text + "<|end|>" for group, count in groups for text in rng.sample(group, count)]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        model(batch.input_ids, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def measure_accuracy(directory, items):
    """Return the fraction of (prompt, answer) `items` that stock transformers completes correctly."""
    model = GPT2LMHeadModel.from_pretrained(directory)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(directory)
    inputs = tokenizer([prompt for prompt, _ in items], padding=True, padding_side="left", return_tensors="pt")
    outputs = model.generate(**inputs, max_new_tokens=8, do_sample=False, pad_token_id=0)
    texts = tokenizer.batch_decode(outputs[:, inputs.input_ids.shape[1] :])
    return sum(text.strip().startswith(answer) for text, (_, answer) in zip(texts, items, strict=True)) / len(items)
