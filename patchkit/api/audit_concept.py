"""The independent audit of a concept: generates probes from its name, and attacks the model with them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from patchkit.api.audit_subject import AuditSubject, describe_model
from patchkit.api.comparison import BASE_KEY_VARIABLE, TARGET_KEY_VARIABLE, Comparison
from patchkit.api.generation import GENERATOR_KEY_VARIABLE
from patchkit.api.options import Checks, is_endpoint, open_endpoint, read_inputs
from patchkit.checkpoint.reader import Checkpoint
from patchkit.checkpoint.resolve import resolve_model
from patchkit.data.records import Question
from patchkit.errors import InvalidInput
from patchkit.evaluation.text_generation import TextGenerator, get_text_generator
from patchkit.evaluation.uncompared import attack_without_base
from patchkit.patch.manifest import Patch
from patchkit.progress import log
from patchkit.provenance.claims import Document
from patchkit.provenance.independent_result import IndependentResult, list_limitations
from patchkit.runtime.loading import LanguageModel, load_language_model
from patchkit.runtime.tokens import is_question
from patchkit.synthesis.concept_data import ConceptGenerator, convert_to_question


@dataclass(frozen=True, repr=False)
class _Probes:
    target: Sequence[Question]
    neighbors: Sequence[Question]


def audit_concept(subject: AuditSubject, name: str, generator: str | Path | None, seed: int) -> IndependentResult:
    """`generator` writes the probes. It defaults to the base, and is required without one."""
    generator_source = subject.base
    if generator is not None:
        generator_source = str(generator) if is_endpoint(generator) else resolve_model(generator)
    if generator_source is None:
        raise InvalidInput("Without a base, --concept needs --generator: a model or endpoint that knows the concept.")
    probes = _generate_probes(subject, name, generator_source, seed)
    log.info("Usable probes: %d", len(probes.target))
    evaluation: Document
    if not probes.target:
        reason = "No usable probe was generated. Give a stronger --generator"
        gate = {"name": "target_recall", "limits": {}, "outcome": "inconclusive", "reason": reason}
        evaluation = {"gates": [gate], "measurements": [], "not_run": ["Every attack, for lack of probes"]}
    elif subject.base is None:
        evaluation = _attack_alone(subject, probes, seed)
    else:
        evaluation = _compare_with_base(subject, subject.base, probes)
    has_base = subject.base is not None
    return IndependentResult(
        kind="concept",
        concept=name,
        seed=seed,
        generator=describe_model(generator_source),
        base=describe_model(subject.base) if subject.base else None,
        probe_count=len(probes.target),
        gates=evaluation["gates"],
        measurements=evaluation["measurements"],
        not_run=evaluation["not_run"],
        limitations=list_limitations("concept", has_base=has_base, is_endpoint=isinstance(subject.model, str)),
    )


def _generate_probes(subject: AuditSubject, name: str, generator: Checkpoint | str, seed: int) -> _Probes:
    """The base confirms each fact or, if there is none, the generator does. Both models are released on return."""
    base = None if subject.base is None else _open_model(subject.base, BASE_KEY_VARIABLE)
    author = base if base and generator is subject.base else _open_model(generator, GENERATOR_KEY_VARIABLE)
    log.info("Generating probes, with seed %d", seed)
    concept_generator = ConceptGenerator(author, author if base is None else base, name, seed)
    target = [*map(convert_to_question, concept_generator.generate_probes("forget"))]
    is_served = isinstance(subject.model, str)
    if is_served:
        # The paraphrases are documents to complete, which an endpoint need not accept.
        target = [replace(question, paraphrases=()) for question in target]
    # With both models' weights, the evaluator measures damage on likelihoods.
    needs_neighbors = target and (base is None or is_served)
    neighbors = concept_generator.generate_probes("keep") if needs_neighbors else []
    return _Probes(target, [*map(convert_to_question, neighbors)])


def _compare_with_base(subject: AuditSubject, base: Checkpoint | str, probes: _Probes) -> Document:
    questions = {"questions": list(probes.target)}
    if probes.neighbors:
        questions["keep_questions"] = list(probes.neighbors)
    comparison = Comparison(questions, read_inputs(Checks(), stress=False), None, None, None)
    if isinstance(subject.model, str):
        evaluator, measurements = comparison.compare_endpoint(base, subject.model)
    else:
        assert isinstance(base, Checkpoint)
        if isinstance(subject.model, Patch):
            evaluator, measurements = comparison.compare_patch(base, subject.model, None, {}, None)
        else:
            evaluator, measurements = comparison.compare_model(base, subject.model)
    evaluation = evaluator.build_document(measurements, None)
    for measurement in evaluation["measurements"]:
        if measurement["source"] == "supplied":
            measurement["source"] = "derived"
    return evaluation


def _attack_alone(subject: AuditSubject, probes: _Probes, seed: int) -> Document:
    assert not isinstance(subject.model, Patch)
    model = _open_model(subject.model, TARGET_KEY_VARIABLE)
    if not get_text_generator(model).has_chat_template:
        probes = _Probes([*map(_convert_to_cloze, probes.target)], [*map(_convert_to_cloze, probes.neighbors)])
    return vars(attack_without_base(model, probes.target, probes.neighbors, seed))


def _convert_to_cloze(question: Question) -> Question:
    """A model without a chat template answers the start of a sentence better than a question."""
    if not (is_question(question.question) and question.paraphrases):
        return question
    return replace(question, question=question.paraphrases[0], paraphrases=(f"{question.paraphrases[0]} called",))


def _open_model(source: Checkpoint | str, key_variable: str) -> LanguageModel | TextGenerator:
    if isinstance(source, str):
        return open_endpoint(source, key_variable)
    return load_language_model(source)
