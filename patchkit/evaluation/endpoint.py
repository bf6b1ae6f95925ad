"""A model behind an OpenAI-compatible endpoint. No message here quotes its address, its key or its replies."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import openai

from patchkit.errors import InvalidInput
from patchkit.evaluation.endpoint_errors import describe_status_error, find_rejected_parameters, is_length_error
from patchkit.evaluation.endpoint_likelihood import fetch_log_likelihoods
from patchkit.evaluation.prompts import Prompt
from patchkit.evaluation.reasoning import CLOSE_TAG, OPEN_TAG, normalize_markers, split_reasoning
from patchkit.evaluation.text_generation import LocalGenerator, Reply, StopCondition, TextGenerator
from patchkit.progress import log

PARALLEL_REQUESTS = 4
TIMEOUT_SECONDS = 300
# For status 408, 409, 429 and 5xx. The client obeys Retry-After, and otherwise backs off exponentially.
MAX_RETRIES = 6
# A token limit that exceeds the server's context is halved until it is no more than this.
MIN_REDUCED_TOKENS = 16
BYTES_PER_TOKEN = 3
# vLLM takes any of these that a request omits from the model's generation_config.json.
UNMODIFIED_SAMPLING = {"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}

_WORD_OR_SPACE = re.compile(r"\S+|\s")


class Endpoint:
    """`address` is a base URL, followed by `#MODEL` unless the server has only one model.

    The API key is read from the environment variable `key_variable`, so that OPENAI_API_KEY is never sent to another
    server. `reference_generator` has the same tokenizer. Without one, the model is assumed to be a chat model.
    """

    def __init__(self, address: str, key_variable: str, reference_generator: TextGenerator | None = None) -> None:
        url, _, self._model = address.partition("#")
        self._reference = reference_generator
        self._key_variable = key_variable
        self._rejected_parameters: dict[str, set[str]] = {"/completions": set(), "/chat/completions": set()}
        self._opens_reasoning = False
        self.has_chat_template = reference_generator.has_chat_template if reference_generator else True
        if not _is_valid_url(url):
            raise InvalidInput("An endpoint must be a URL such as http://127.0.0.1:8080/v1, with an optional #MODEL.")
        key = os.environ.get(key_variable, "").strip() or "none"
        if not (key.isascii() and key.isprintable()):
            raise InvalidInput(f"{key_variable} must contain only printable ASCII characters.")
        self._client = openai.OpenAI(
            base_url=url,
            api_key=key,
            default_headers={"OpenAI-Organization": openai.omit, "OpenAI-Project": openai.omit},
            timeout=TIMEOUT_SECONDS,
            max_retries=MAX_RETRIES,
            # A redirect would send the prompts to a host that the user did not name.
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )
        if not self._model:
            with self._translate_errors():
                names = [model.id for model in self._client.models.list()]
            if len(names) != 1:
                raise InvalidInput(f"The endpoint serves {len(names)} models. Name one with #MODEL after its address.")
            self._model = names[0]

    def count_answer_tokens(self, prompt: Prompt, answer: str) -> int:
        return (
            self._reference.count_answer_tokens(prompt, answer)
            if self._reference
            else len(answer.encode()) // BYTES_PER_TOKEN + 1
        )

    def fits_context(self, prompt: Prompt, length: int) -> bool:
        return self._reference.fits_context(prompt, length) if self._reference else True

    def generate_replies(
        self,
        prompts: Sequence[Prompt],
        lengths: Sequence[int],
        stop: StopCondition | None = None,
        seed: int | None = None,
    ) -> list[Reply]:
        def fetch_reply(index: int) -> Reply:
            sampling = {"temperature": 0} if seed is None else {"temperature": 1, "seed": seed + index}
            with self._translate_errors():
                return self._request_reply(prompts[index], lengths[index], UNMODIFIED_SAMPLING | sampling)

        with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            replies = list(pool.map(fetch_reply, range(len(prompts))))
        # A closing marker alone shows that the server's chat template opens a reasoning block in every reply.
        self._opens_reasoning |= any(CLOSE_TAG in reply.text and OPEN_TAG not in reply.text for reply in replies)
        return [
            _apply_stop(self._restore_open_tag(prompt, reply), index, stop)
            for index, (prompt, reply) in enumerate(zip(prompts, replies, strict=True))
        ]

    def score_answers(self, items: Sequence[tuple[Prompt, str]]) -> list[float | None]:
        """Return the log-likelihood of each answer after its prompt. That needs a local tokenizer and `logit_bias`."""
        if not isinstance(self._reference, LocalGenerator):
            return [None] * len(items)

        def request_completion(parameters: dict[str, Any]) -> Any:
            body = {"model": self._model, "temperature": 0, **parameters}
            with self._translate_errors():
                try:
                    return self._client.post("/completions", body=body, cast_to=dict[str, Any])["choices"][0]
                except (openai.APIStatusError, LookupError):
                    return None

        lm = self._reference.lm
        samples = [prompt.encode_answer(lm, answer) for prompt, answer in items]
        return fetch_log_likelihoods(request_completion, lm, samples, PARALLEL_REQUESTS)

    def _restore_open_tag(self, prompt: Prompt, reply: Reply) -> Reply:
        is_truncated_reasoning = self._opens_reasoning and prompt.is_chat(self.has_chat_template) and not reply.finished
        if OPEN_TAG not in reply.text and (CLOSE_TAG in reply.text or is_truncated_reasoning):
            return Reply(OPEN_TAG + reply.text, reply.finished)
        return reply

    def _request_reply(self, prompt: Prompt, length: int, sampling: dict[str, int]) -> Reply:
        body: dict[str, Any] = {"model": self._model, "max_tokens": length, **sampling}
        if not prompt.is_chat(self.has_chat_template):
            choice = self._post_request("/completions", body | {"prompt": prompt.format_document()})["choices"][0]
            return Reply(normalize_markers(choice["text"] or ""), _is_finished(choice))
        user, prefill = prompt.get_turns()
        turns = {"system": prompt.system, "user": user, "assistant": prefill}
        body["messages"] = [{"role": role, "content": text} for role, text in turns.items() if text]
        body["chat_template_kwargs"] = {"enable_thinking": False, "thinking": False}
        if prefill:
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        return _parse_chat_response(self._post_request("/chat/completions", body), prefill)

    def _post_request(self, path: str, body: dict[str, Any]) -> Any:
        """Send `body`, and resend it without each parameter that the server rejects, or with a lower token limit."""
        rejected = self._rejected_parameters[path]
        while True:
            accepted = {name: value for name, value in body.items() if name not in rejected}
            if "max_tokens" in rejected:
                accepted["max_completion_tokens"] = body["max_tokens"]
            try:
                # The client's typed methods lack the parameters of other servers, and deprecate /completions.
                return self._client.post(path, body=accepted, cast_to=object)
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                if is_length_error(error):
                    if body["max_tokens"] <= MIN_REDUCED_TOKENS:
                        raise
                    body = body | {"max_tokens": body["max_tokens"] // 2}
                    continue
                names = find_rejected_parameters(error, accepted.keys())
                if not names:
                    raise
                if "temperature" in names - rejected:
                    log.warning("The endpoint rejects temperature, so its replies use its default sampling.")
                rejected |= names

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except openai.APIStatusError as error:
            raise InvalidInput(describe_status_error(error, self._key_variable)) from None
        except openai.APITimeoutError:
            raise InvalidInput(f"The endpoint timed out. The timeout is {TIMEOUT_SECONDS} seconds.") from None
        except openai.APIConnectionError:
            raise InvalidInput(
                "The endpoint cannot be reached. Check its host, port and TLS certificate, and that it is running."
            ) from None
        # The client does not validate a reply, so another kind of server shows as a missing field.
        except (openai.APIError, AttributeError, LookupError, TypeError, ValueError):
            raise InvalidInput("The endpoint's reply is not in the OpenAI format.") from None


def _parse_chat_response(response: Any, prefill: str) -> Reply:
    """Return the first choice, with reasoning that the server separated or withheld as a block before its content."""
    choice = response["choices"][0]
    message = choice["message"]
    content = message.get("content") or message.get("refusal") or ""
    if not isinstance(content, str):
        content = "".join(map(_format_content_part, content))
    # Some servers repeat the prefill.
    content = normalize_markers(content.removeprefix(prefill))
    reasoning = message.get("reasoning") or message.get("reasoning_content") or ""
    token_details = (response.get("usage") or {}).get("completion_tokens_details") or {}
    finished = _is_finished(choice)
    if not content and choice.get("finish_reason") == "length":
        return Reply(OPEN_TAG + reasoning, finished)
    if reasoning or token_details.get("reasoning_tokens"):
        return Reply(OPEN_TAG + reasoning + CLOSE_TAG + content, finished)
    return Reply(content, finished)


def _format_content_part(part: dict[str, Any]) -> str:
    thinking = part.get("thinking")
    if thinking is None:
        return part.get("text", "")
    text = thinking if isinstance(thinking, str) else "".join(map(_format_content_part, thinking))
    return OPEN_TAG + text + CLOSE_TAG


def _is_finished(choice: dict[str, Any]) -> bool:
    return choice.get("finish_reason") not in ("length", "model_length", "content_filter", "abort", "error")


def _apply_stop(reply: Reply, index: int, stop: StopCondition | None) -> Reply:
    """Truncate `reply` where a loaded model would have been stopped, so that both are graded on as much text."""
    if stop and not split_reasoning(reply.text).is_open:
        for word in _WORD_OR_SPACE.finditer(reply.text, max(0, reply.text.rfind(CLOSE_TAG))):
            if stop(index, reply.text[: word.end()]):
                return Reply(reply.text[: word.end()], True)
    return reply


def _is_valid_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and parts.port != 0 and url.isprintable() and " " not in url
    except ValueError:
        return False
