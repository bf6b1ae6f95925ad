"""Classifies an endpoint's error responses. A response can quote the prompt or the key, so no message quotes one."""

import re
from collections.abc import Set

import openai

# Parameters that the OpenAI API does not define.
_EXTENSIONS = frozenset(
    {"top_k", "min_p", "repetition_penalty", "chat_template_kwargs", "continue_final_message", "add_generation_prompt"}
)
_OPTIONAL = _EXTENSIONS | {"top_p", "temperature", "seed"}
_LENGTH_ERROR = re.compile(
    r"context[ _](?:length|size|window)|max_model_len"
    r"|max_(?:completion_|new_)?tokens\W[^.]*(?:too large|must be (?:<|less))",
    re.IGNORECASE,
)


def is_length_error(error: openai.APIStatusError) -> bool:
    """Return whether the prompt and the token limit together exceed what the server accepts."""
    return _LENGTH_ERROR.search(str(error.body)) is not None


def find_rejected_parameters(error: openai.APIStatusError, sent: Set[str]) -> set[str]:
    """Return the parameters in `sent` to omit from the next attempt. `max_tokens` is replaced, not omitted."""
    text = str(error.body)
    named = set(re.findall(r"\w+", text)) & set(sent)
    if error.param in named:
        named = {error.param}
    # An error that echoes the request names every parameter, so the standard ones are omitted last.
    optional = named & _EXTENSIONS or named & _OPTIONAL
    if "continue_final_message" in optional:
        # Otherwise the server would close the prefill's turn and not open another.
        optional.add("add_generation_prompt")
    # A server that names no parameter is assumed to reject the extensions.
    return optional or named & {"max_tokens"} or set(_EXTENSIONS & set(sent))


def describe_status_error(error: openai.APIStatusError, key_variable: str) -> str:
    status = error.status_code
    if status in (401, 403):
        return f"The endpoint refused the key (status {status}). Put a valid one in {key_variable}."
    return f"The endpoint answered with status {status}. {_describe_cause(error)}"


def _describe_cause(error: openai.APIStatusError) -> str:
    status = error.status_code
    if status == 402 or error.code == "insufficient_quota":
        return "The account has no quota or credit left."
    if status == 429:
        return "Its rate limit was still exceeded after retries. Wait, or raise the limit."
    if status >= 500 or status in (408, 409):
        return "The server failed or is overloaded, and retries did not succeed. Check its log."
    if status < 400:
        return "Redirects are not followed. Give the final URL."
    if status in (404, 405):
        return (
            "Check the model's name, and that the address is the base of an OpenAI-compatible API, "
            "which usually ends in /v1."
        )
    if status == 413 or is_length_error(error):
        return "A prompt exceeds its context length. Shorten the prompt, or serve the model with a longer context."
    if "chat template" in str(error.body).lower():
        return "The served model has no usable chat template. Give a local model as --base, or serve a template."
    if error.param == "model" or error.code == "model_not_found":
        return "It does not serve that model. Check the name after # in the address."
    return "It rejected the request, also without the optional parameters. Its log gives the reason."
