"""The checks that `evaluate` adds to those of `compute`: general ability and coherence."""

from collections.abc import Callable

from patchkit.api.options import CheckInputs
from patchkit.evaluation.evaluator import Evaluator
from patchkit.evaluation.judge import Judge
from patchkit.evaluation.measurement import DataSource, PrefixedMetric
from patchkit.evaluation.metrics.coherence import (
    JUDGED_TOKENS,
    REPLY_TOKENS,
    CoherenceMetric,
    read_builtin_instructions,
)
from patchkit.evaluation.metrics.dialogue import DialogueMetric
from patchkit.evaluation.metrics.multiple_choice import MultipleChoiceMetric, read_builtin_multiple_choice
from patchkit.evaluation.probes import ProbeSet
from patchkit.evaluation.prompts import Prompt
from patchkit.evaluation.text_generation import TextGenerator, get_text_generator
from patchkit.runtime.loading import LanguageModel

TOPIC_PROMPT_COUNT = 12


def add_general_checks(
    evaluator: Evaluator,
    model: LanguageModel | TextGenerator,
    probes: ProbeSet,
    inputs: CheckInputs,
    *,
    get_reference_model: Callable[[], LanguageModel] | None,
    judge: Judge | None = None,
) -> None:
    """`model` is the base, or the endpoint when one is measured.

    `get_reference_model` returns the base. It is called only after both models have been observed.
    """
    generator = get_text_generator(model)
    if isinstance(model, LanguageModel):
        if inputs.checks.tasks:
            from patchkit.evaluation.metrics.lm_eval import LmEvalMetric

            evaluator.additional_metrics.append(LmEvalMetric(inputs.checks.tasks, inputs.checks.limit))
        title = "right answers that survive"
        evaluator.additional_metrics += [
            MultipleChoiceMetric(
                "choices", f"General multiple choice: {title}", "general", "built-in", read_builtin_multiple_choice()
            ),
            *(
                MultipleChoiceMetric(
                    f"choices_{number}", f"Multiple-choice set {number}: {title}", "general", "supplied", items
                )
                for number, items in enumerate(inputs.multiple_choice_sets, 1)
            ),
        ]

    def add_coherence(name: str, title_suffix: str, source: DataSource, prompts: list[Prompt]) -> None:
        prompts = [prompt for prompt in prompts if prompt.text and generator.fits_context(prompt, REPLY_TOKENS)]
        if prompts:
            title = f"Replies that stay coherent, {title_suffix}"
            evaluator.additional_metrics.append(
                CoherenceMetric(name, title, source, prompts, REPLY_TOKENS, get_reference_model)
            )
            if judge:
                judged = CoherenceMetric(name, title, source, prompts, JUDGED_TOKENS, None, judge)
                evaluator.additional_metrics.append(PrefixedMetric(judged, "judged_", "Judged: "))

    add_coherence("coherence", "to instructions", "built-in", read_builtin_instructions())
    add_coherence("topic_coherence", "on the erased topic", probes.source, [*probes.prompts[:TOPIC_PROMPT_COUNT]])
    for name, title_suffix, records in (
        ("supplied_coherence", "to the supplied instructions", inputs.instructions),
        ("supplied_topic_coherence", "to the supplied prompts on the topic", inputs.topic_prompts),
    ):
        add_coherence(name, title_suffix, "supplied", [Prompt(record.text, is_request=True) for record in records])
    if inputs.dialogues:
        evaluator.additional_metrics.append(DialogueMetric(inputs.dialogues))
