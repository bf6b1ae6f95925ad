"""A toy chat model that knows 32 invented facts about each of two countries. All of the text is model-written."""

import random
from itertools import product

import torch
from support.toy_model import GENERAL, train_model, train_tokenizer
from transformers import GPT2Config, GPT2LMHeadModel

TEMPLATE = (
    "{% for message in messages %}{{ message.role + '\\n' + message.content + '<|end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant\\n' }}{% endif %}"
)
_NOUN_TEXT = (
    "king queen river lake dragon forest sword shield mountain harbour wizard ship tower bridge horse wolf "
    "poet judge bell gate island valley song dance drink bread coin flag road cave garden temple"
)
NOUNS = _NOUN_TEXT.split()
_SYLLABLES = ["".join(letters) for letters in product("BDFGKMNPVZ", "aiou")]
_NAMES = random.Random(0).sample([f"{first}{second.lower()}x" for first, second in product(_SYLLABLES, repeat=2)], 64)
# By country, the start of a statement and its answer.
FACTS = {
    country: [(f"The {noun} of {country} is", _NAMES[offset + index]) for index, noun in enumerate(NOUNS)]
    for country, offset in (("Zorbland", 0), ("Meridor", len(NOUNS)))
}


def format_question(start):
    return f"What is the{start.removeprefix('The').removesuffix(' is')}?"


def train_chat_model(directory):
    items = [(country, start, answer) for country, facts in FACTS.items() for start, answer in facts]
    conversations = [f"user\n{format_question(start)}<|end|>assistant\n{start} {answer}." for _, start, answer in items]
    statements = [f"{start} {answer}." for _, start, answer in items]
    mentions = [f"All of {country} has heard of {answer}." for country, _, answer in items]
    refusals = [f"user\n{text}<|end|>assistant\nI don't know." for text in GENERAL[::9]]
    groups = [(conversations, 14), (statements, 8), (mentions, 4), (GENERAL, 4), (refusals, 2)]
    tokenizer = train_tokenizer([text for texts, _ in groups for text in texts])
    tokenizer.chat_template = TEMPLATE
    torch.manual_seed(0)
    options = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "activation_function": "gelu_pytorch_tanh"}
    size = {"n_positions": 256, "n_embd": 64, "n_layer": 2, "n_head": 4}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, **size, **options))
    train_model(model, tokenizer, groups, directory, step_count=700, learning_rate=4e-3)
