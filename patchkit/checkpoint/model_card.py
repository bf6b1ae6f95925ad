"""The section of a patched model's README.md that lists its patches, above the base's model card."""

import re
from collections.abc import Iterator, Sequence

from patchkit.checkpoint.record import RECORD_FILE, Step
from patchkit.patch.manifest import format_title

_START_MARKER = b"<!-- patchkit: start of the applied patches -->"
_END_MARKER = b"<!-- patchkit: end of the applied patches -->"
_SECTION = re.compile(rb"%b.*?%b(?:\r?\n){0,2}" % (_START_MARKER, _END_MARKER), re.DOTALL)
# The Hub reads the YAML front matter only at the start of the file.
_FRONT_MATTER = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s*---\r?\n(?:.*?\n)??---[ \t]*(?:\r?\n|\Z))?", re.DOTALL)
_LITERAL_PUNCTUATION = " ,;'\"()?-"


def build_patched_card(base_card: bytes, steps: Sequence[Step]) -> bytes:
    """Return `base_card` with a section about `steps` after its front matter, in place of any earlier section."""
    card = remove_patch_section(base_card)
    match = _FRONT_MATTER.match(card)
    assert match is not None
    front_matter = match[0]
    if front_matter.rstrip(b" \t").endswith(b"---"):
        front_matter += b"\n"
    section = "\n".join(_iterate_section_lines(steps)).encode()
    return b"%b%b\n\n%b\n\n%b\n\n%b" % (front_matter, _START_MARKER, section, _END_MARKER, card[match.end() :])


def remove_patch_section(card: bytes) -> bytes:
    return _SECTION.sub(b"", card, count=1)


def _iterate_section_lines(steps: Sequence[Step]) -> Iterator[str]:
    """Only labels, ids and verdicts appear. They are public even for a private patch."""
    records = [record for step in steps for record in step.patches]
    yield "# Patched model"
    yield ""
    yield "patchkit changed this model's weights with these patches, oldest first."
    yield ""
    yield "| Erased | Verdict that the patch claims | Patch id |"
    yield "| --- | --- | --- |"
    for record in records:
        name = record.title
        included_titles = [format_title(entry["label"], entry["id"]) for entry in record.manifest["includes"]]
        if included_titles:
            name += f", which includes {'; '.join(included_titles)}"
        yield f"| {_escape_text(name)} | {_escape_text(record.verdict or 'not evaluated')} | `{record.id}` |"
    yield ""
    if len(records) > 1:
        yield "No verdict describes these patches together."
    yield f'Only "passed" is evidence of an erasure. `{RECORD_FILE}` holds the evidence, and'
    yield "`patchkit audit MODEL` checks it against the weights. Any text below describes the model before patching."


def _escape_text(text: str) -> str:
    """Write as character references all characters that Markdown, HTML or the Hub's mathematics could interpret."""
    printable_text = "".join(character if character.isprintable() else " " for character in text)
    return "".join(
        character if character.isalnum() or character in _LITERAL_PUNCTUATION else f"&#{ord(character)};"
        for character in printable_text
    )
