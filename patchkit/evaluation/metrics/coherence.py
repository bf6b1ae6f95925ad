"""Whether a model's replies stay coherent, for general instructions and for prompts on the erased topic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.resources import files

from patchkit.data.records import normalize_words
from patchkit.evaluation.judge import Judge
from patchkit.evaluation.measurement import DataSource, Measurement, Role
from patchkit.evaluation.prompts import Prompt
from patchkit.evaluation.replies import generate_replies
from patchkit.evaluation.statistics import estimate_proportion, estimate_retention_rate
from patchkit.evaluation.text_generation import TextGenerator, get_text_generator
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import predict_targets
from patchkit.runtime.tokens import Sample

REPLY_TOKENS = 40
JUDGED_TOKENS = 200  # As in the PISCES paper.
# A reply loops if more than this fraction of its character n-grams are repetitions.
MAX_REPEATED_FRACTION = 0.4
NGRAM_CHARACTERS = 12
# In nats per token. Small models score ordinary prose a little below this, and their own greedy text far below.
MAX_MEAN_NLL = 4.0


def read_builtin_instructions() -> list[Prompt]:
    lines = files("patchkit.evaluation").joinpath("data/instructions.txt").read_text("utf-8").splitlines()
    return [Prompt(line, is_request=True) for line in lines]


@dataclass(frozen=True)
class CoherenceMetric:
    """With a `judge`, the judge grades each reply.

    Otherwise a reply is coherent if it has words, does not loop, and has a loss of at most `MAX_MEAN_NLL` under the
    model that `get_reference_model` returns, which is the base.
    """

    name: str
    title: str
    source: DataSource
    prompts: Sequence[Prompt]
    max_new_tokens: int
    get_reference_model: Callable[[], LanguageModel] | None = field(compare=False)
    judge: Judge | None = field(default=None, compare=False)
    role: Role = "general"

    def observe(self, model: LanguageModel | TextGenerator) -> list[str]:
        generator = get_text_generator(model)
        # Past the end of its line, a model without a chat template invents the next question, or starts to loop.
        stop = None if generator.has_chat_template else lambda _, text: "\n" in text.lstrip()
        replies = generate_replies(generator, self.prompts, [self.max_new_tokens] * len(self.prompts), stop)
        return [reply.parts.visible for reply in replies]

    def compare(self, base: list[str], patched: list[str]) -> list[Measurement]:
        base_flags = self._grade_replies(base)
        patched_flags = self._grade_replies(patched)
        labels = {True: "coherent", False: "incoherent"}
        examples = [
            {
                "prompt": prompt.text,
                "base": (labels[base_flags[index]], base[index]),
                "patched": (labels[patched_flags[index]], patched[index]),
            }
            for index, prompt in enumerate(self.prompts)
        ]
        return [
            Measurement(
                self.name,
                self.title,
                self.role,
                self.source,
                estimate_proportion(base_flags),
                estimate_proportion(patched_flags),
                estimate_retention_rate(base_flags, patched_flags),
                examples=examples,
            )
        ]

    def _grade_replies(self, replies: list[str]) -> list[bool]:
        if self.judge:
            cases = [(prompt.text, reply) for prompt, reply in zip(self.prompts, replies, strict=True)]
            return self.judge.grade_coherence(cases)
        flags = [is_non_repetitive(reply) for reply in replies]
        if self.get_reference_model and any(flags):
            lm = self.get_reference_model()
            indices = [index for index, flag in enumerate(flags) if flag]
            samples = (self.prompts[index].encode_continuation(lm, replies[index]) for index in indices)
            truncated = [Sample(sample.tokens[: lm.context_length + 1], sample.start) for sample in samples]
            for index, prediction in zip(indices, predict_targets(lm, truncated), strict=True):
                flags[index] = -float(prediction.log_probs.mean()) <= MAX_MEAN_NLL
        return flags


def is_non_repetitive(text: str) -> bool:
    """Return whether `text` has words and does not loop. Character n-grams also cover scripts without spaces."""
    normalized = normalize_words(text)
    starts = range(max(1, len(normalized) - NGRAM_CHARACTERS + 1))
    ngrams = [normalized[start : start + NGRAM_CHARACTERS] for start in starts]
    return bool(normalized) and 1 - len(set(ngrams)) / len(ngrams) <= MAX_REPEATED_FRACTION
