"""Rewrites one record in the frame of another: the same text, with its own subject and values."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from patchkit.targets.record_terms import Span, find_subject, find_words, is_guessable, is_identifying_word
from patchkit.targets.variants import copy_number_format
from patchkit.targets.wordings import UNLISTED, Segment, Wording

MAX_FRAMES = 6


def select_frames(listed: Sequence[Wording], generated: Sequence[Wording]) -> list[Wording]:
    """Return one wording for each of the most frequent frames, cut after its first value.

    A generated frame whose value is guessable must occur twice, since garbled text can also end in such a value.
    """
    groups: dict[tuple[str, str], list[Wording]] = {}
    for wording in (*listed, *generated):
        values = _find_values(wording)
        if values:
            (subject_start, subject_end), (start, end) = values[0]
            frame = replace(wording, segments=wording.slice_segments(0, end))
            groups.setdefault((wording.text[:subject_start], wording.text[subject_end:start]), []).append(frame)
    frames = [
        group[0]
        for group in sorted(groups.values(), key=len, reverse=True)
        if len(group) > 1 or group[0].record != UNLISTED or not is_guessable(group[0].segments[-1].text)
    ]
    return frames[:MAX_FRAMES]


def iterate_reframed_wordings(wording: Wording, frames: Sequence[Wording]) -> Iterator[Wording]:
    """Yield each value of `wording`, with its subject, in each frame. Only the value is marked."""
    for frame in frames:
        for frame_subject, (frame_start, frame_end) in _find_values(frame)[:1]:
            example = frame.text[frame_start:frame_end]
            for subject, (start, end) in _find_values(wording):
                value = wording.text[start:end]
                if is_identifying_word(value) != is_identifying_word(example):
                    continue
                name = _copy_case(wording.text[slice(*subject)], frame.text[slice(*frame_subject)])
                context = replace(frame, segments=frame.slice_segments(0, frame_start))
                context = context.replace_range(*frame_subject, name)
                value_segment = Segment(
                    copy_number_format(_copy_case(value, example), example),
                    frame.segments[-1].role,
                    wording.slice_segments(start)[0].span_index,
                )
                segments = (*(replace(segment, span_index=None) for segment in context.segments), value_segment)
                yield replace(frame, record=wording.record, segments=segments)


def mark_values(wording: Wording, template_words: Collection[str]) -> Wording:
    """Mark a whole record's identifiers or, without any, the only informative word after its subject."""
    if not wording.is_whole:
        return wording
    words = [word for word in find_words(wording.content) if word.is_informative and word.key not in template_words]
    values = [word for word in words if is_identifying_word(word.text)]
    subject = find_subject(wording.content, len(wording.text))
    later_words = [word for word in words if subject and word.start >= subject[1]]
    if not values and len(later_words) == 1:
        values = later_words
    for span_index, word in enumerate(values):
        value = replace(wording.slice_segments(word.start, word.end)[0], span_index=span_index)
        segments = (*wording.slice_segments(0, word.start), value, *wording.slice_segments(word.end))
        wording = replace(wording, segments=segments)
    return replace(wording, is_whole=False)


def _find_values(wording: Wording) -> list[tuple[Span, Span]]:
    """Return the ranges of each marked value's subject and of the value."""
    spans = [(start, end) for segment, start, end in wording.iterate_segments() if segment.span_index is not None]
    pairs = [(find_subject(wording.content, span[0]), span) for span in spans]
    return [(subject, span) for subject, span in pairs if subject]


def _copy_case(text: str, example: str) -> str:
    if example.isupper():
        return text.upper()
    if example.islower():
        return text.lower()
    return text.title() if text.isupper() or text.islower() else text
