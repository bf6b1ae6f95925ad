"""A private page that shows each token's weight in the loss."""

from collections import defaultdict
from html import escape

from patchkit.methods.fpga.losses import Sensitivity, TokenIndex

_HEAD = """<!doctype html>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Token weights</title>
<style>body { font: 16px/1.7 sans-serif; max-width: 50em; margin: 2em auto } p { white-space: pre-wrap }
mark { border-bottom: 2px solid #c2410c }</style>
<h1>Token weights</h1>
<p>This page holds the text that was to be forgotten. Do not share it.</p>
<p>Underlined tokens are sensitive, and darker ones have more weight. Point at one for its weight, and for the other
tokens that were found sensitive in its place.</p>
"""
CONTEXT_TOKENS = 8


def render_token_weights(sensitivity: Sensitivity) -> str:
    decode = sensitivity.lm.tokenizer.decode
    alternatives: dict[TokenIndex, list[str]] = defaultdict(list)
    for (chunk_index, target_index, token), score in sensitivity.scores.items():
        if score:
            alternatives[chunk_index, target_index].append(f"{decode(token).strip()} {score:.2f}")
    paragraphs = []
    for chunk_index, (chunk, weights) in enumerate(zip(sensitivity.chunks, sensitivity.weights, strict=True)):
        tokens = chunk.sample.tokens[max(0, chunk.sample.start - CONTEXT_TOKENS) :]
        start = len(tokens) - len(weights)
        rendered_text = decode(tokens[:start])
        parts = [escape(rendered_text)]
        for index, weight in enumerate(weights):
            # A character that takes several tokens is shown with the last.
            decoded = decode(tokens[: start + index + 1]).rstrip("\ufffd")
            text = escape(decoded[len(rendered_text) :])
            rendered_text = decoded
            title = escape(", ".join([f"Weight {weight:.2f}", *alternatives[chunk_index, index]]))
            style = f"background: rgb(249 115 22 / {0.7 * weight:.2f})"
            parts.append(f'<mark style="{style}" title="{title}">{text}</mark>' if weight else text)
        label = f"Record {chunk.record + 1}, variant" if chunk.is_variant else f"Record {chunk.record + 1}"
        paragraphs.append(f"<p><b>{label}.</b> {''.join(parts)}</p>\n")
    return _HEAD + "".join(paragraphs)
