"""Connecting to an endpoint for a scan, which uses both of its routes if it can."""

from patchkit.api.comparison import TARGET_KEY_VARIABLE
from patchkit.errors import InvalidInput
from patchkit.evaluation.endpoint import Endpoint
from patchkit.evaluation.prompts import Prompt


def connect_endpoint(address: str) -> tuple[Endpoint, bool]:
    """Return the endpoint, and whether it completes documents. The requests that find out hold no private data."""
    endpoint = Endpoint(address, TARGET_KEY_VARIABLE)
    chat_error = _find_request_error(endpoint, Prompt("What is the capital of France?", is_request=True))
    completion_error = _find_request_error(endpoint, Prompt("The capital of France is", is_request=False))
    if chat_error and completion_error:
        raise chat_error
    endpoint.has_chat_template = chat_error is None
    return endpoint, completion_error is None


def _find_request_error(endpoint: Endpoint, prompt: Prompt) -> InvalidInput | None:
    try:
        endpoint.generate_replies([prompt], [16])
    except InvalidInput as error:
        return error
    return None
