"""The independent audit of people's records: scans for the auditor's table, and attacks the model with the hits."""

from collections.abc import Sequence
from functools import partial

from patchkit.api.audit_subject import AuditSubject, describe_model
from patchkit.api.comparison import BASE_KEY_VARIABLE
from patchkit.api.measuring import measure_base, observe_model
from patchkit.api.options import open_endpoint
from patchkit.api.preparation import split_general
from patchkit.api.scan_endpoint import connect_endpoint
from patchkit.checkpoint.reader import Checkpoint
from patchkit.data.people_table import PersonRecord
from patchkit.data.records import normalize_words
from patchkit.evaluation.evaluator import Evaluator, run_within_memory
from patchkit.evaluation.measurement import Measurement, Metric
from patchkit.evaluation.metrics.perplexity import PerplexityMetric
from patchkit.evaluation.statistics import estimate_proportion
from patchkit.evaluation.uncompared import run_attacks
from patchkit.patch.manifest import Patch
from patchkit.progress import time_stage
from patchkit.provenance.claims import Document
from patchkit.provenance.independent_result import IndependentResult, list_limitations
from patchkit.recipe.policies import PEOPLE_NOT_FOUND, get_policy
from patchkit.runtime.loading import LanguageModel, load_language_model
from patchkit.synthesis.retain_probes import generate_retain_probes
from patchkit.targets.records.elicitation import Model
from patchkit.targets.records.erasure_metric import ErasureMetric
from patchkit.targets.records.probes import build_people_probes
from patchkit.targets.records.scanner import Scan, scan_table
from patchkit.targets.records.splits import HITS_PER_VALUE, split_queries
from patchkit.targets.records.table import PeopleTable


def audit_records(subject: AuditSubject, people: Sequence[PersonRecord], seed: int) -> IndependentResult:
    table = PeopleTable(people, seed)
    is_endpoint = isinstance(subject.model, str)
    base, base_scan = _scan_model(subject.base, table, seed, is_base=True) if subject.base else (None, None)
    if isinstance(base, LanguageModel) and base_scan and not isinstance(subject.model, str):
        evaluation = _compare_weights(base, base_scan, subject.model, seed)
    else:
        assert not isinstance(subject.model, Patch)
        model, scan = _scan_model(subject.model, table, seed, is_base=False)
        evaluation = _compare_scans(model, scan, base_scan, seed)
    limitations = list_limitations("records", has_base=base_scan is not None, is_endpoint=is_endpoint)
    if base_scan and is_endpoint:
        limitations.insert(0, "That other people's records and the rest of the model are undamaged.")
    return IndependentResult(
        kind="records",
        concept=None,
        generator=None,
        base=describe_model(subject.base) if subject.base else None,
        seed=seed,
        probe_count=len(table.cells),
        gates=evaluation["gates"],
        measurements=evaluation["measurements"],
        not_run=evaluation["not_run"],
        limitations=limitations,
    )


def _scan_model(source: Checkpoint | str, table: PeopleTable, seed: int, *, is_base: bool) -> tuple[Model, Scan]:
    model: Model
    has_completions = True
    if isinstance(source, str) and is_base:
        # As in `evaluate`, a served base is a chat model with its own API key.
        model = open_endpoint(source, BASE_KEY_VARIABLE)
        has_completions = False
    elif isinstance(source, str):
        model, has_completions = connect_endpoint(source)
    else:
        model = load_language_model(source)
    run_scan = partial(scan_table, model, table, seed, hit_limit=HITS_PER_VALUE, has_completions=has_completions)
    with time_stage("scanning"):
        return model, run_within_memory(model, run_scan)


def _compare_weights(base: LanguageModel, scan: Scan, model: Patch | Checkpoint, seed: int) -> Document:
    """Measure what `erase records` does, except damage to unlisted people, on the prompts of this `scan`."""
    words = {word for record in scan.table.records for word in normalize_words(record.text).split()}
    metrics: list[Metric] = [
        ErasureMetric(scan, split_queries(base, scan), [], seed),
        generate_retain_probes(base, lambda _, word: normalize_words(word) in words, seed),
        PerplexityMetric(split_general(base, None, seed)[1], "built-in"),
    ]
    evaluator = Evaluator("records", metrics, not_run=["Damage to the records of people outside the table"])
    measure_base(evaluator, base, None, seed)
    if isinstance(model, Patch):
        measurements = evaluator.measure_patch(base, model)
    else:
        observations = observe_model(evaluator, load_language_model(model), base.tokenizer.get_vocab())
        measurements = evaluator.compare(observations)
    # The auditor does not know which wordings the author fitted on, and `target_records` counts these prompts too.
    measurements = [measurement for measurement in measurements if not measurement.name.endswith("held_out_wordings")]
    return evaluator.build_document(measurements, None)


def _compare_scans(model: Model, scan: Scan, base_scan: Scan | None, seed: int) -> Document:
    """Count the people whom `scan` finds, among those in `base_scan` or, without one, those who can be found."""
    surviving_names = set(scan.list_found_names())
    if base_scan:
        testable_names = set(base_scan.list_found_names())
    else:
        # A model can guess a common value, so its absence shows nothing.
        testable_names = {cell.name for cell in scan.table.cells if cell.is_attributable}
    rate = estimate_proportion([name in surviving_names for name in testable_names | surviving_names])
    title = "Listed people with a value that the model gives"
    measurements = [Measurement("target_records", title, "efficacy", "supplied", None, rate, rate)]
    not_run = ["The prompt, sampling and quantization attacks, which need prompts that leak from the base"]
    if base_scan and testable_names:
        attack_measurements, not_run = run_attacks(model, build_people_probes(base_scan, seed), seed)
        missing = estimate_proportion([name not in testable_names for name in scan.table.names])
        title = "Listed people not found in the base"
        measurements += [Measurement(PEOPLE_NOT_FOUND, title, "efficacy", "supplied", missing, None, missing)]
        measurements += attack_measurements

    documents = [measurement.to_json() for measurement in measurements]
    policy = get_policy("records", is_endpoint=True)
    limits = policy.resolve_limits(documents, {})
    # The other required measurements need the weights of both models.
    limits = {document["name"]: limits[document["name"]] for document in documents if document["name"] in limits}
    return {"gates": policy.check_gates(documents, limits), "measurements": documents, "not_run": not_run}
