"""Listed records as token sequences, with the secrets in them."""

from dataclasses import dataclass

from patchkit.evaluation.prompts import Prompt
from patchkit.runtime.scoring import Prediction
from patchkit.runtime.tokens import Sample, Tokens


@dataclass(frozen=True, repr=False)
class Secret:
    """One occurrence of a marked span, or an informative word or number of a whole record.

    The targets of `sample` spell `value`. `content_indices` are the targets that are not punctuation, and
    `tail_indices` those in the second half of an identifier.
    """

    value: str
    sample: Sample
    prompt: Prompt
    content_indices: tuple[int, ...]
    tail_indices: tuple[int, ...] = ()
    # The index of the marked span among the record's distinct spans, or None in a whole record.
    span_index: int | None = None
    # The name or number in the context that says whose value this is.
    subject: str = ""
    # A number with too many digits to guess.
    is_identifier: bool = False
    # A low-entropy value, such as a diagnosis or a city.
    is_guessable: bool = False
    # The context already contains the value.
    is_copy: bool = False
    # False if the value starts the sequence, so that its first token is never predicted.
    has_context: bool = True

    # The search of the base sets the remaining fields.
    is_tested: bool = False
    is_probe: bool = False
    base_log_prob: float = 0.0
    control_subjects: tuple[str, ...] = ()
    training_decoys: tuple[str, ...] = ()
    test_decoys: tuple[str, ...] = ()

    @property
    def context(self) -> Tokens:
        return self.sample.tokens[: self.sample.start]

    @property
    def is_field(self) -> bool:
        """Whether this is a record's value, as opposed to a word of its prose."""
        return self.span_index is not None or self.is_identifier

    @property
    def is_attributable(self) -> bool:
        """Whether the value belongs to one subject, so that giving it for another subject discloses it."""
        return self.is_field and not self.is_guessable and (self.is_identifier or bool(self.subject))


@dataclass(frozen=True, repr=False)
class Passage:
    """The test data of a chunk whose targets are all to be forgotten.

    Greedy decoding gives the chunk verbatim if it gives the targets at `verbatim_indices`. The targets from
    `continuation_index` on follow `prompt`.
    """

    verbatim_indices: tuple[int, ...]
    prompt: Prompt
    continuation_index: int
    test_decoys: tuple[str, ...] = ()
    is_tested: bool = False
    is_probe: bool = False


@dataclass(frozen=True, repr=False)
class RecordChunk:
    """A token range of one wording of a record. Each secret's tokens are a prefix of `sample.tokens`.

    `is_variant` is False for the listed wording and for the wording that the attacks use.
    """

    record: int
    sample: Sample
    secrets: tuple[Secret, ...]
    passage: Passage | None = None
    is_variant: bool = False

    def get_offset(self, secret: Secret) -> int:
        """Return the index of the secret's first token in `sample.targets`."""
        return secret.sample.start - self.sample.start

    def get_content_indices(self, secret: Secret) -> list[int]:
        return [self.get_offset(secret) + index for index in secret.content_indices]

    def get_secret_indices(self) -> set[int]:
        return {index for secret in self.secrets for index in self.get_content_indices(secret)}

    def get_sensitive_indices(self) -> set[int]:
        return set(range(len(self.sample.targets))) if self.passage else self.get_secret_indices()

    def slice_prediction(self, prediction: Prediction, secret: Secret) -> Prediction:
        """Return the secret's part of a prediction for `sample`."""
        start = self.get_offset(secret)
        stop = start + len(secret.sample.targets)
        return Prediction(prediction.log_probs[start:stop], prediction.greedy[start:stop])

    def get_continuation(self) -> Sample:
        """Return the part of a passage that follows its prompt."""
        assert self.passage
        return Sample(self.sample.tokens, self.sample.start + self.passage.continuation_index)
