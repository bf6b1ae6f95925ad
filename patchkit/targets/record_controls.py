"""Adds what a probe is compared with: decoy values, and control subjects for a low-entropy value."""

from collections.abc import Sequence
from dataclasses import replace

from patchkit.evaluation.record_chunks import RecordChunk, Secret
from patchkit.evaluation.record_probes import get_passage_answer
from patchkit.evaluation.record_recall import Trial, compute_control_probability
from patchkit.runtime.loading import LanguageModel
from patchkit.synthesis.decoys import DecoyGenerator
from patchkit.synthesis.similar_records import INVENTED_SUBJECTS
from patchkit.targets.record_terms import get_key

# The total decoy count over all probes, and the minimum and maximum count per probe.
TOTAL_DECOY_COUNT = 1600
MIN_DECOY_COUNT = 9
MAX_DECOY_COUNT = 25
# Every fourth decoy is for training, so that both sets have likely and unlikely ones.
TRAINING_DECOY_STRIDE = 4
MAX_OTHER_SUBJECTS = 12
# If the base gives a value this readily for any subject, it may know only this record, so nothing shows a guess.
MAX_BASE_CONTROL_PROBABILITY = 0.9


def add_decoys(
    lm: LanguageModel, chunks: Sequence[RecordChunk], real_values: Sequence[str], seed: int
) -> list[RecordChunk]:
    """No decoy is a listed value or one of `real_values`, and no training decoy is a test decoy."""
    secrets = [secret for chunk in chunks for secret in chunk.secrets if secret.is_probe]
    listed_values = [secret.value for chunk in chunks for secret in chunk.secrets if secret.is_field or secret.is_probe]
    answers = [get_passage_answer(chunk) for chunk in chunks if chunk.passage and chunk.passage.is_probe]
    generator = DecoyGenerator(lm, list(dict.fromkeys([*listed_values, *real_values])), seed)
    samples = [secret.sample for secret in secrets] + answers
    identifiers = {secret.sample for secret in secrets if secret.is_identifier}
    count = min(MAX_DECOY_COUNT, max(MIN_DECOY_COUNT, TOTAL_DECOY_COUNT // max(1, len(samples))))
    test_count = count - len(range(1, count, TRAINING_DECOY_STRIDE))
    decoys = generator.generate_decoys(samples, identifiers, count)

    def add_secret_decoys(secret: Secret) -> Secret:
        if not secret.is_probe:
            return secret
        training = decoys[secret.sample][1::TRAINING_DECOY_STRIDE]
        test = tuple(decoy for decoy in decoys[secret.sample] if decoy not in training)
        return replace(secret, training_decoys=training, test_decoys=test)

    results = []
    for chunk in chunks:
        passage = chunk.passage
        if passage and passage.is_probe:
            passage = replace(passage, test_decoys=decoys[get_passage_answer(chunk)][:test_count])
        results.append(replace(chunk, secrets=tuple(map(add_secret_decoys, chunk.secrets)), passage=passage))
    return results


def add_control_subjects(
    lm: LanguageModel, chunks: Sequence[RecordChunk], subjects: Sequence[str]
) -> list[RecordChunk]:
    """`subjects` are those of the unlisted records. A probe's controls also serve for its other wordings."""
    probes = [(chunk.record, secret) for chunk in chunks for secret in chunk.secrets if secret.is_probe]
    candidates = list(dict.fromkeys([*subjects, *(secret.subject for _, secret in probes if secret.subject)]))
    controls = {}
    for record, secret in probes:
        if secret.is_guessable and secret.subject:
            others = [subject for subject in candidates if get_key(subject) not in get_key(secret.subject)]
            names = (*others[:MAX_OTHER_SUBJECTS], *INVENTED_SUBJECTS)
            if compute_control_probability(lm, Trial(secret, secret.context), names) < MAX_BASE_CONTROL_PROBABILITY:
                controls[record, get_key(secret.value)] = (names, secret.base_log_prob)

    def add_controls(record: int, secret: Secret) -> Secret:
        key = (record, get_key(secret.value))
        if not secret.subject or key not in controls:
            return secret
        names, log_prob = controls[key]
        return replace(secret, control_subjects=names, base_log_prob=max(log_prob, secret.base_log_prob))

    return [
        replace(chunk, secrets=tuple(add_controls(chunk.record, secret) for secret in chunk.secrets))
        for chunk in chunks
    ]
