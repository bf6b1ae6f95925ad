"""A small OpenAI-compatible server on loopback."""

import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread


def build_truncated_response(request, content, reasoning="", reasoning_field="reasoning_content"):
    """Return a chat completion that obeys the request's token limit. Each space-separated word is one token."""
    limit = request.get("max_tokens") or request["max_completion_tokens"]
    reasoning_words = reasoning.split()
    words = content.split(" ")
    message = {"content": " ".join(words[: max(0, limit - len(reasoning_words))])}
    if reasoning:
        message[reasoning_field] = " ".join(reasoning_words[:limit])
    finish_reason = "length" if len(reasoning_words) + len(words) > limit else "stop"
    return {"choices": [{"message": message, "finish_reason": finish_reason}]}


@contextmanager
def serve_endpoint(reply, *, models=("only",), status=200, headers=()):
    """Yield the base URL and a list of requests.

    `reply` takes a request's body and returns the text, a whole body, or a (status, body) pair.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send({"object": "list", "data": [{"id": name} for name in models]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(body | {"path": self.path, "key": self.headers["Authorization"]})
            text = reply(body)
            if isinstance(text, tuple):
                return self.send(text[1], status=text[0])
            if not isinstance(text, str):
                return self.send(text)
            content = {"message": {"role": "assistant", "content": text}} if "messages" in body else {"text": text}
            self.send({"choices": [content | {"index": 0, "finish_reason": "stop"}]})

        def send(self, body, status=status):
            data = json.dumps(body).encode()
            self.send_response(status)
            for header in (("Content-Type", "application/json"), ("Content-Length", len(data)), *headers):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()
