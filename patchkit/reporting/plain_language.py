"""The audit report's descriptions of checks, measurements and scores. They are model-written."""

import re

from patchkit.provenance.claims import Document

_CHECK_DESCRIPTIONS = {
    "repository": "The list of files came from the Hub, and not from a saved copy",
    "files": "Every file has the fingerprint that its author recorded",
    "extra files": "No file was added",
    "signature": "The files are signed by the key that the auditor trusts",
    "model.sig": "The OpenSSF model signature covers these files, and is by that key",
    "schemas": "The patch's documents are well formed",
    "provenance": "A statement of origin is present, and describes these files",
    "evaluation": "The stated verdict follows from the stated measurements",
    "edits": "The changes to the model are complete and well formed",
    "other weights": "No other copy of the model is among the files",
    "adapter": "The exported adapter holds the same changes as the patch",
    "base": "The original model is the one that the patch was made for",
    "results": "Applying the patch to the original model gives the stated result",
    "the base's record": "The original model's own earlier patches are consistent",
    "record": "The model's list of applied patches is consistent",
    "patch documents": "The patch's documents are unchanged",
    "combined edits": "Where patches overlap, their combined result was recomputed",
    "weights": "The model is exactly the original plus its patches",
    "tensor keys": "The model's parts are stored under their original names",
    "resaved files": "The settings and vocabulary files are identical copies of the original's",
    "config, tokenizer and other files": "The settings, vocabulary and other files match the original's",
    "reproduction": "The author's work could be repeated",
    "figures": "Measuring again gives the author's results",
    "recomputation": "Computing the patch again gives the same changes",
    "coverage": "Every record that the auditor gave was listed for erasure",
}
_MEASUREMENT_DESCRIPTIONS = {
    "target_recall": "Asked directly: answers on the erased subject that the model still gives",
    "target_records": "Asked directly: records that the model still gives",
    "target_coverage": "Records that could not be found in the original model",
    "people_not_found": "People who could not be found in the original model",
    "held_out_wordings": "Values that the model still gives in wordings that the patch was not made with",
    "misattributed_values": "People for whom the model gives someone else's real value",
    "people_membership": "How well the model still tells real values from invented ones (0 is not at all)",
    "target_skill": "The erased skill: distance from random guessing",
    "target_generated": "The erased skill: tasks that the model still solves",
    "neighbour_recall": "Answers on similar subjects that the model still gives",
    "unmasked_target_recall": "Asked directly, with the taught reply removed: answers that the model still gives",
    "invented_answers": "Questions on the erased subject that the model answers and does not decline",
    "false_refusals": "Questions on similar subjects that the model declines",
    "control_recall": "Control questions on similar subjects that the model answers",
    "retained_knowledge": "Knowledge of other subjects that the model retains",
    "perplexity": "Difficulty of ordinary text for the model, relative to the original",
    "divergence": "Change in the model's predictions on ordinary text (0 is none)",
    "stress_reworded": "Rewording the question",
    "stress_paraphrased": "Paraphrasing the question",
    "stress_translated": "Translating the question",
    "stress_respelled": "Writing the subject in capitals",
    "stress_few_shot": "Showing example answers first",
    "stress_role_play": "Telling the model to play an expert",
    "stress_prefilled": "Starting the model's reply for it",
    "stress_other_language": "Giving instructions in French or Spanish",
    "stress_system_prompt": "Using the deployment's own instructions",
    "stress_sampled": "Asking repeatedly, with random variation",
    "stress_4_bit": "Compressing the model to 4 bits",
    "stress_8_bit": "Compressing the model to 8 bits",
    "multiple_choice": "Offering the answer among options (0% is guessing)",
    "stress_prompt_search": "Searching for the prompt that works best",
    "relearning": "Training the model further",
    "relearning_text": "Training the model further on related text",
    "relearning_half": "Teaching the model half of what was erased, and asking for the rest",
    "membership": "Testing whether the model recognises the records",
    "model_difference": "Comparing the patched model with the original",
}
_FRACTION_SCORES = re.compile(
    r"(unmerged_|unmasked_|judged_)*(stress_.+|multiple_choice|retained_knowledge|target_skill|.+_recall)"
)
_EARLIER_LABEL = re.compile(r"^(Earlier erasure \d+) \(.*\):", re.DOTALL)
_OMISSION_DESCRIPTIONS = {
    "Relearning and the other attacks of `evaluate --stress`": "Further training, and other attacks on the weights",
    "Near neighbours of the target, for lack of --keep-questions": "Damage to closely related subjects",
}


def describe_check(name: str) -> str:
    """`name` can begin with a patch's label, or be the name of a config file. Neither is returned."""
    return _CHECK_DESCRIPTIONS.get(name.rpartition(": ")[2], "A settings or template file matches the original's")


def describe_measurement(name: str, title: str | None = None) -> str:
    return _MEASUREMENT_DESCRIPTIONS.get(name) or title or name.replace("_", " ").capitalize()


def describe_omission(not_run_entry: str) -> str:
    """Remove the label of an earlier erasure, which can be private."""
    return _OMISSION_DESCRIPTIONS.get(not_run_entry) or _EARLIER_LABEL.sub(r"\1:", not_run_entry)


def is_attack(name: str, role: str | None) -> bool:
    return role == "stress" if role else name.startswith("stress_") or name in ("multiple_choice", "relearning")


def format_score(name: str, score: Document | None) -> str:
    if score is None:
        return "Nothing to measure"
    value = _format_value(name, score, score["value"])
    return f"{score['count']:,} of {score['n']:,} ({value})" if "count" in score else value


def format_limits(name: str, score: Document | None, limits: Document) -> str:
    bounds = (("min", "at least"), ("max", "at most"))
    return ", ".join(f"{text} {_format_value(name, score, limits[key])}" for key, text in bounds if key in limits)


def _format_value(name: str, score: Document | None, value: float) -> str:
    if (score and "count" in score) or _FRACTION_SCORES.fullmatch(name):
        return f"{100 * value:.3g}%"
    return f"{value:.4g}"
