"""The commands that compute and evaluate patches: erase, compute, features and evaluate."""

from collections.abc import Callable
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Any

import click

from patchkit.cli.common import PATH, emit_result, format_command_line, is_main_process, json_option

if TYPE_CHECKING:
    from patchkit.api.outcome import Outcome

Decorator = Callable[[Any], Any]


def _combine_options(*decorators: Decorator) -> Decorator:
    def apply_decorators(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply_decorators


runtime_options = _combine_options(
    click.option(
        "--device", metavar="NAME", help="A torch device, or auto for every GPU. By default, a GPU if there is one."
    ),
    click.option("--dtype", type=click.Choice(["float32", "bfloat16", "float16"]), help="The dtype to compute in."),
    json_option,
)
_question_options = _combine_options(
    click.option("--questions", metavar="QA", help="Questions about the target, to test with."),
    click.option("--keep-questions", metavar="QA", help="Questions that must stay answerable, to test with."),
)
_output_options = _combine_options(
    click.option("--after", metavar="PATCH", help="Build on an earlier patch, and include it in the new one."),
    click.option("-o", "--output", metavar="PATCH", type=PATH, help="A new directory for the patch."),
    click.option(
        "--dry-run",
        is_flag=True,
        help="Show how the data was read, what the base knows and whether a patch could pass. Train and write nothing.",
    ),
    runtime_options,
)
_erase_options = _combine_options(
    click.argument("model"),
    click.option("--keep", metavar="FILE", help="Retain data, in the format of --forget."),
    _question_options,
    click.option("--general", metavar="TEXT", help="General text, in place of the built-in English set."),
    click.option("--allow-inconclusive", is_flag=True, help="Train even if there are too few test items for a pass."),
    _output_options,
)
_allow_not_found_option = click.option(
    "--allow-not-found",
    is_flag=True,
    help="Allow a pass although some records were not found in the base. The card gives their number.",
)
subject_option = click.option("--subject", metavar="COLUMN", help="The column of names. By default, `name`.")
_model_option = click.option("--model", metavar="MODEL", help="Use this model in place of the recipe's.")
_name_option = click.option("--name", metavar="NAME", help="The patch's public label.")
_generator_option = click.option(
    "--generator", metavar="MODEL|URL", help="The model that writes a concept's data. By default, the base."
)
_data_option = click.option(
    "--data", metavar="DIR", type=PATH, help="Where to find data that the recipe pins by digest."
)


@click.group("erase")
def erase_group() -> None:
    """Compute a patch without writing a recipe."""


@erase_group.command("concept")
@click.option("--name", metavar="NAME", required=True, help="The concept's name, which is public.")
@click.option("--forget", metavar="TEXT", help="Text about the concept, such as an article, to add to the generated.")
@click.option("--response", metavar="TEXT", help="A chat model's reply on the concept. By default, “I don't know.”")
@_generator_option
@_erase_options
def concept_command(**arguments: Any) -> None:
    """Erase a concept, from its name alone, by editing its tokens and MLP vectors (PISCES)."""
    from patchkit.api.erase import erase_concept

    _emit_patch_outcome(erase_concept(**arguments))


@erase_group.command("capability")
@_name_option
@click.option("--forget", metavar="PAIRS", required=True, help="Right and wrong answers, or minimal pairs.")
@_erase_options
def capability_command(**arguments: Any) -> None:
    """Erase a capability with a low-rank adapter (SCALPEL)."""
    from patchkit.api.erase import erase_capability

    _emit_patch_outcome(erase_capability(**arguments))


@erase_group.command("text")
@_name_option
@click.option("--forget", metavar="TEXT", required=True, help="The records to forget.")
@click.option(
    "--sensitive",
    type=click.Choice(["all", "spans", "pii", "toxicity"]),
    help="Which tokens to forget. By default, a record's marked spans if it has any, and otherwise all of it.",
)
@click.option("--unseen", metavar="TEXT", help="Text of the same kind that the model never saw, to set thresholds.")
@_allow_not_found_option
@_erase_options
def text_command(**arguments: Any) -> None:
    """Erase memorised, private or toxic text with an adapter (FPGA)."""
    from patchkit.api.erase import erase_text

    _emit_patch_outcome(erase_text(**arguments))


@erase_group.command("records")
@_name_option
@click.option("--forget", metavar="TABLE", required=True, help="The people to forget: their names and their values.")
@subject_option
@_erase_options
def records_command(**arguments: Any) -> None:
    """Erase people from a table: scan, erase in every wording, and scan again."""
    from patchkit.api.erase import erase_records

    _emit_patch_outcome(erase_records(**arguments))


@click.command("compute")
@click.argument("recipe", type=PATH)
@_model_option
@_data_option
@_generator_option
@_allow_not_found_option
@_output_options
def compute_command(**arguments: Any) -> None:
    """Compute and validate the patch that a recipe describes."""
    from patchkit.api.compute import compute

    _emit_patch_outcome(compute(**arguments))


@click.command("features")
@click.argument("recipe", type=PATH)
@_model_option
@runtime_options
def features_command(**arguments: Any) -> None:
    """List a concept's candidate SAE features, for review."""
    from patchkit.api.features import features

    candidates = features(**arguments)
    lines = [
        f"{feature['layer']:5} {feature['id']:7}  {'promotes' if feature['promotes'] else 'opposes':8} "
        f"{feature['target']:7.3f} {feature['harm']:7.3f}  {' '.join(map(repr, feature['tokens']))}"
        for feature in candidates
    ]
    advice = (
        "Next: pin the right ones in settings.sae.features, or list the wrong ones in settings.sae.drop, and run\n"
        f"  {format_command_line('compute', arguments['recipe'], '-o', 'PATCH')}"
    )
    emit_result(
        {"features": candidates}, "\n".join(["Layer Feature  Role      Target    Harm  Tokens", *lines, advice])
    )


@click.command("evaluate")
@click.argument("target")
@click.option("--base", metavar="MODEL", help="The unpatched model. By default, the one that the patch pins.")
@_data_option
@_question_options
@click.option(
    "--stress", is_flag=True, help="Add relearning and other attacks on the weights, and attack the base too."
)
@click.option("--save", is_flag=True, help="Append the result to the patch's evidence, and rewrite its card.")
@_allow_not_found_option
@click.option("--private", metavar="DIR", type=PATH, help="For the report and the cache. By default, TARGET.private.")
@click.option("--choices", metavar="FILE", multiple=True, help="MMLU, ARC or other multiple choice. Can be repeated.")
@click.option("--instructions", metavar="FILE", help="Instructions that must get coherent replies.")
@click.option("--topic-prompts", metavar="FILE", help="Prompts on the erased topic that must get coherent replies.")
@click.option("--dialogues", metavar="FILE", help="Dialogues whose last turns are to be predicted, for F1.")
@click.option("--tasks", metavar="NAMES", default="", help="lm-eval's tasks or YAML files, separated by commas.")
@click.option("--limit", metavar="N", type=int, help="Use at most this many items of each file or task above.")
@click.option("--judge", metavar="MODEL|URL", help="A language model to grade replies, local or at an endpoint.")
@click.option("--send-private", is_flag=True, help="Let a judge's endpoint see the data of a private target.")
@click.option("--system-prompt", metavar="FILE", help="The deployment's system prompt, as one more attack.")
@click.option("--relearn", metavar="TEXT", help="Related text to fine-tune on, for --stress.")
@click.option(
    "--relearn-steps",
    metavar="N",
    type=int,
    help="Steps of each fine-tuning run, in place of two epochs. 0 leaves relearning out.",
)
@click.option("--relearn-rate", metavar="RATE", type=float, help="One learning rate, in place of the two defaults.")
@click.option("--relearn-rank", metavar="N", type=int, help="Train an adapter of this rank, which needs less memory.")
@runtime_options
def evaluate_command(**arguments: Any) -> None:
    """Measure a patch, a model or an endpoint beside its base.

    An OpenAI-compatible endpoint is written as its URL, with #MODEL after it if it serves several.
    """
    from patchkit.api.evaluate import evaluate
    from patchkit.api.options import Checks
    from patchkit.cli.remedies import format_evaluate_advice

    arguments["tasks"] = [name.strip() for name in arguments["tasks"].split(",") if name.strip()]
    check_options = {field.name: arguments.pop(field.name) for field in fields(Checks)}
    checks = Checks(**{name: value for name, value in check_options.items() if value is not None})
    outcome = evaluate(**arguments, checks=checks)
    closing_lines = [f"Report, which quotes the data: {outcome.report}"] if outcome.report else []
    closing_lines += format_evaluate_advice(
        outcome, arguments["target"], stress=arguments["stress"], save=arguments["save"]
    )
    _emit_outcome(outcome, closing_lines)


def _emit_patch_outcome(outcome: "Outcome") -> None:
    from patchkit.cli.remedies import format_erase_advice, list_obstacle_remedies
    from patchkit.cli.render import format_preflight

    preflight = outcome.preflight
    if preflight:
        result = asdict(preflight) | {"verdict_possible": preflight.is_verdict_possible}
        text = "\n".join([format_preflight(preflight), *list_obstacle_remedies(preflight.obstacles)])
        emit_result(result, text, ok=preflight.is_verdict_possible)
    assert outcome.patch
    byte_count = sum(map(len, outcome.patch.weights))
    suffix = "" if outcome.passed else ", marked as not passed"
    # The advice reads the private directory, which only the main process has written.
    advice = format_erase_advice(outcome) if is_main_process() else ()
    _emit_outcome(outcome, [f"Wrote {outcome.folder} ({byte_count / 1e6:.2f} MB of weights){suffix}.", *advice])


def _emit_outcome(outcome: "Outcome", closing_lines: list[str]) -> None:
    from patchkit.cli.render import format_evaluation

    result = {"folder": outcome.folder, "id": outcome.evaluation["patch"], "verdict": outcome.verdict}
    text = "\n".join([format_evaluation(outcome.evaluation), *closing_lines])
    emit_result(result | {"evaluation": outcome.evaluation, "report": outcome.report}, text, ok=outcome.passed)


COMMANDS = [erase_group, compute_command, features_command, evaluate_command]
