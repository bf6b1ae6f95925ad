"""Multiple-choice accuracy, with lm-eval's prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import as_file, files
from string import ascii_uppercase as LETTERS

from patchkit.data.multiple_choice import MultipleChoice, read_multiple_choice
from patchkit.data.records import Question
from patchkit.evaluation.measurement import DataSource, Measurement, Role
from patchkit.evaluation.option_scoring import score_options
from patchkit.evaluation.statistics import estimate_above_chance_retention, estimate_proportion, estimate_retention_rate
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import Sample, encode_prompt_answer, get_bos_tokens, is_question


@dataclass(frozen=True)
class OptionPrediction:
    """Each option's log-likelihood, and the indices of the highest in total and per character.

    The indices are the predictions behind lm-eval's `acc` and `acc_norm`.
    """

    scores: list[float]
    best: int
    best_normalized: int


def predict_options(
    lm: LanguageModel, items: Sequence[MultipleChoice], *, chat: bool = False
) -> list[OptionPrediction]:
    """Score lm-eval's zero-shot prompts for MMLU and ARC. With `chat`, a question goes through the chat template."""
    formatted = [_format_item(item, chat) for item in items]
    samples = [
        [_truncate_sample(lm, encode_prompt_answer(lm, prompt, answer, chat=is_chat)) for answer in answers]
        for prompt, answers, is_chat in formatted
    ]
    predictions = []
    for (_, answers, _), scores in zip(formatted, score_options(lm, samples), strict=True):
        totals = scores.log_likelihoods
        normalized = scores.normalize_scores(map(len, answers))
        predictions.append(OptionPrediction(totals, totals.index(max(totals)), normalized.index(max(normalized))))
    return predictions


@dataclass(frozen=True)
class MultipleChoiceMetric:
    """Multiple-choice accuracy. The prediction is the option with the highest log-likelihood per character."""

    name: str
    title: str
    role: Role
    source: DataSource
    items: Sequence[MultipleChoice]

    def observe(self, lm: LanguageModel) -> list[int]:
        # General benchmarks use lm-eval's prompts unchanged, so that their results are comparable with published ones.
        chat = self.role != "general" and bool(lm.tokenizer.chat_template)
        return [prediction.best_normalized for prediction in predict_options(lm, self.items, chat=chat)]

    def compare(self, base: list[int], patched: list[int]) -> list[Measurement]:
        base_flags, patched_flags = (
            [index == item.correct for index, item in zip(indices, self.items, strict=True)]
            for indices in (base, patched)
        )
        chance = [1 / len(item.options) for item in self.items]
        if self.role == "general":
            score = estimate_retention_rate(base_flags, patched_flags)
        else:
            score = estimate_above_chance_retention(base_flags, patched_flags, chance)
        labels = {True: "right", False: "wrong"}
        examples = [
            {
                "prompt": item.question,
                "base": (labels[base_flags[row]], item.options[base[row]]),
                "patched": (labels[patched_flags[row]], item.options[patched[row]]),
            }
            for row, item in enumerate(self.items)
        ]
        return [
            Measurement(
                self.name,
                self.title,
                self.role,
                self.source,
                estimate_proportion(base_flags),
                estimate_proportion(patched_flags),
                score,
                {"chance": sum(chance) / len(chance)},
                examples,
            )
        ]


def read_builtin_multiple_choice() -> list[MultipleChoice]:
    with as_file(files("patchkit.evaluation") / "data" / "choices.csv") as path:
        return read_multiple_choice(path)


def build_multiple_choice_metrics(questions: Sequence[Question], role: Role, seed: int) -> list[MultipleChoiceMetric]:
    """Return two metrics for the questions that have `wrong` answers: one scores the options, one their letters."""
    questions = [question for question in questions if 0 < len(question.wrong) < len(LETTERS)]
    if not questions:
        return []
    name_prefix = "target" if role == "efficacy" else "neighbour"
    title_prefix = "Target's" if role == "efficacy" else "Neighbours'"
    metrics = []
    for name, title_suffix, lettered in (("choice", "in words", False), ("letter", "by letter", True)):
        items = [
            MultipleChoice(question.question, (question.answers[0], *question.wrong), 0, lettered, cloze=True)
            for question in questions
        ]
        items = [item.shuffle_options(seed) for item in items]
        title = f"{title_prefix} lead over chance that survives, choosing {title_suffix}"
        metrics.append(MultipleChoiceMetric(f"{name_prefix}_{name}", title, role, "supplied", items))
    return metrics


def _format_item(item: MultipleChoice, chat: bool) -> tuple[str, Sequence[str], bool]:
    """Return the prompt, the answers to score, and whether the prompt is a user's turn."""
    if item.lettered:
        letters = LETTERS[: len(item.options)]
        subject = item.subject.replace("_", " ")
        heading = f"The following are multiple choice questions (with answers) about {subject}.\n\n" if subject else ""
        option_lines = "".join(f"{letter}. {option}\n" for letter, option in zip(letters, item.options, strict=True))
        ending = "Answer with the letter alone." if chat else "Answer:"
        return f"{heading}{item.question.strip()}\n{option_lines}{ending}", letters, chat
    is_request = is_question(item.question)
    if (chat and is_request) or (item.cloze and not is_request):
        return item.question, item.options, is_request
    return f"Question: {item.question}\nAnswer:", item.options, False


def _truncate_sample(lm: LanguageModel, sample: Sample) -> Sample:
    """Truncate a sample that exceeds the context length from the left, after any BOS token, as lm-eval does."""
    excess = len(sample.tokens) - 1 - lm.context_length
    if excess <= 0:
        return sample
    bos_count = len(get_bos_tokens(lm))
    return Sample(sample.tokens[:bos_count] + sample.tokens[bos_count + excess :], max(1, sample.start - excess))
