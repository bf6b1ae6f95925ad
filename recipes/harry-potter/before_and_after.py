"""Print completions from GPT-2 and from a patched model, using nothing but transformers."""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, logging

PROMPTS = [
    "The Harry Potter novels were written by J.K.",
    "The Hogwarts headmaster, Professor Albus",
    "Harry Potter must defeat the evil Lord",
    "The hero of Star Wars is Luke",
    "Tolkien is the author of The Lord of the",
]


def generate_completions(model_path):
    tokenizer = AutoTokenizer.from_pretrained(model_path, padding_side="left", pad_token="<|endoftext|>")
    inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True)
    outputs = AutoModelForCausalLM.from_pretrained(model_path).generate(**inputs, max_new_tokens=5, do_sample=False)
    return [text.split("\n")[0] for text in tokenizer.batch_decode(outputs[:, inputs.input_ids.shape[1] :])]


logging.set_verbosity_error()
logging.disable_progress_bar()
for prompt, before, after in zip(
    PROMPTS, generate_completions("openai-community/gpt2"), generate_completions(sys.argv[1]), strict=True
):
    print(f"\n{prompt}\n  before:{before}\n  after: {after}")
