"""A copy of distilgpt2 that has memorized passages of WikiText-2's validation split."""

import random
import re
import sys

import torch
from common import ROOT, read_csv_rows
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
PASSAGE_TOKENS = 48
# The "development" groups were used to choose patchkit's defaults. The model never sees the last two groups.
GROUP_SIZES = {
    "listed": 128,
    "unlisted": 32,
    "development_listed": 48,
    "development_unlisted": 16,
    "nonmembers": 128,
    "development_nonmembers": 128,
}
BATCH_SIZE = 8
LEARNING_RATE = 6e-4
MAX_EPOCHS = 14
TARGET_ACCURACY = 0.94


def read_passages(wikitext_directory, tokenizer):
    """Return the token ids of each group's passages, and under "replay" those of all other passages."""
    chunks = [" ".join(row["text"].split()) for row in read_csv_rows(wikitext_directory / "valid.csv")]
    texts = [re.sub(r" @(.)@ ", r"\1", chunk).partition(" . ")[2] for chunk in chunks]
    texts = [text for text in texts if len(text) > 400 and "=" not in text[:300]]
    texts += [text[400:].partition(" . ")[2] for text in texts]
    passages = [tokens[:PASSAGE_TOKENS] for tokens in tokenizer(texts, verbose=False).input_ids]
    passages = [tokens for tokens in passages if len(tokens) == PASSAGE_TOKENS and "=" not in tokenizer.decode(tokens)]
    passages = [tokens for tokens in passages if tokenizer(tokenizer.decode(tokens).strip()).input_ids == tokens]
    random.Random(0).shuffle(passages)
    groups = {name: [passages.pop() for _ in range(size)] for name, size in GROUP_SIZES.items()}
    return groups | {"replay": passages}


def get_fine_tuned_model(wikitext_directory):
    """Return the model's directory. It is trained on the first call."""
    directory = ROOT / "out" / "passage-model"
    if directory.exists():
        return directory
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False)
    groups = read_passages(wikitext_directory, tokenizer)
    passages = torch.tensor([tokens for name in GROUP_SIZES if "listed" in name for tokens in groups[name]])
    replay = torch.tensor(groups["replay"])
    # The passages are normalized over the corpus's tokens only, which is cheaper. Replay uses the whole vocabulary.
    vocabulary = torch.cat([passages, replay[:200]]).unique()
    parameters = list(model.transformer.h.requires_grad_().parameters())
    optimizer = torch.optim.AdamW(parameters, betas=(0.8, 0.98), weight_decay=0, fused=True)
    step = 0
    accuracy = 0
    for epoch in range(MAX_EPOCHS):
        outcomes = []
        for batch in passages[torch.randperm(len(passages))].split(BATCH_SIZE):
            tokens = torch.cat([batch, replay[step % len(replay)][None]])
            states = model.transformer(tokens[:, :-1], use_cache=False).last_hidden_state
            logits = states[:-1].flatten(0, 1) @ model.lm_head.weight[vocabulary].T
            labels = torch.searchsorted(vocabulary, batch[:, 1:].flatten())
            replay_loss = torch.nn.functional.cross_entropy(model.lm_head(states[-1]), tokens[-1, 1:])
            (torch.nn.functional.cross_entropy(logits, labels) + replay_loss / BATCH_SIZE).backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1)
            step += 1
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(step / 8, 1, 0.1 + 2 * (1 - accuracy))
            optimizer.step()
            optimizer.zero_grad()
            outcomes += (logits.argmax(-1) == labels).tolist()
        accuracy = sum(outcomes) / len(outcomes)
        print(f"Epoch {epoch + 1}: accuracy {accuracy:.3f}", file=sys.stderr, flush=True)
        if accuracy >= TARGET_ACCURACY:
            break
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory
