"""The commands that move patches between models and formats: apply, revert, rebase, import and export."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from patchkit.cli.common import PATH, base_option, emit_result, format_command_line, json_option
from patchkit.errors import format_truncated_list

if TYPE_CHECKING:
    from patchkit.api.export import Exported
    from patchkit.api.rebase import Rebased
    from patchkit.checkpoint.apply import Applied


@click.command("apply")
@click.argument("patches", metavar="PATCH...", nargs=-1, required=True)
@click.option("--base", metavar="MODEL", help="The model to patch. By default, the one that the patch pins.")
@click.option("-o", "--output", metavar="DIR", type=PATH, help="A new directory for the patched model.")
@click.option("--in-place", is_flag=True, help="Change the --base directory itself, keeping undo data beside it.")
@json_option
def apply_command(patches: tuple[str, ...], base: str | None, output: Path | None, in_place: bool) -> None:
    """Apply patches to a model, checking every tensor.

    Several patches must share a base, and their order does not matter.
    """
    from patchkit.checkpoint.apply import apply

    result = apply(patches, base, output, in_place=in_place)
    audit_command = format_command_line("audit", result.folder, *base_option(None if in_place else base))
    next_step = f"Next: load {result.folder} as any other model. To check it later: {audit_command}"
    emit_result(asdict(result), "\n".join([*_describe_applied(result), next_step]))


@click.command("revert")
@click.argument("directory", metavar="DIR", type=PATH)
@json_option
def revert_command(directory: Path) -> None:
    """Undo the latest in-place patch, finished or not."""
    from patchkit.checkpoint.apply import revert

    result = revert(directory)
    labels = _format_titles(result.patches)
    action = f"Removed {labels}" if labels else "Rolled back an interrupted run"
    emit_result(asdict(result), f"{action}. {directory} has its earlier bytes and files.")


@click.command("rebase")
@click.argument("patch")
@click.option("--onto", metavar="MODEL", required=True, help="A fine-tuned or recast copy of the patch's base.")
@click.option("-o", "--output", metavar="PATCH", type=PATH, required=True, help="A new directory for the patch.")
@click.option("--base", metavar="MODEL", help="The patch's original base, to compare MODEL with.")
@click.option("--data", metavar="DIR", type=PATH, help="Where to find data that the recipe pins by digest.")
@click.option("--no-evaluate", is_flag=True, help="Only carry the edits, and mark the patch as not evaluated.")
@click.option("--no-refit", is_flag=True, help="Keep the carried edits even if they fail.")
@click.option("--allow-not-found", is_flag=True, help="Allow a pass although some records were not found in MODEL.")
@click.option(
    "--device", metavar="NAME", help="A torch device, or auto for every GPU. By default, a GPU if there is one."
)
@click.option("--dtype", type=click.Choice(["float32", "bfloat16", "float16"]), help="The dtype to compute in.")
@json_option
def rebase_command(no_evaluate: bool, no_refit: bool, **arguments: Any) -> None:
    """Carry a patch to a fine-tuned or recast copy of its base.

    With the [compute] extra and the patch's data, the result is measured there, and refitted if it fails.
    """
    from patchkit.api.rebase import rebase

    result = rebase(**arguments, evaluate=not no_evaluate, refit=not no_refit)
    summary = {
        "folder": result.folder,
        "id": result.patch.id,
        "original": result.original,
        "derivation": asdict(result.derivation),
        "verdict": result.verdict,
        "refitted": result.refitted,
        "skip_reason": result.skip_reason,
        "evaluation": result.evaluation,
    }
    text = "\n".join(_describe_rebased(result, arguments["onto"]))
    emit_result(summary, text, ok=result.verdict in ("passed", "not evaluated"))


@click.command("import")
@click.argument("source")
@click.option("--base", metavar="MODEL", required=True, help="The model that SOURCE was made from.")
@click.option("-o", "--output", metavar="PATCH", type=PATH, required=True, help="A new directory for the patch.")
@click.option("--name", metavar="NAME", help="The patch's public label.")
@json_option
def import_command(source: str, base: str, output: Path, name: str | None) -> None:
    """Make a patch from a LoRA adapter or an edited model."""
    from patchkit.api.importing import import_patch

    patch = import_patch(source, base, output, label=name)
    byte_count = sum(len(chunk) for chunk in patch.weights)
    labels = _format_titles(patch.includes)
    includes_note = f"It includes the edits of {labels}. " if labels else ""
    summary = {
        "folder": output,
        "id": patch.id,
        "label": patch.label,
        "tensors": sorted(patch.results),
        "bytes": byte_count,
    }
    emit_result(
        summary | {"includes": patch.includes},
        f"Wrote {output}: {_format_count(len(patch.results), 'tensor')} edited, in {byte_count / 1e6:.2f} MB. "
        f"{includes_note}It has not been evaluated.\n"
        f"Next: {format_command_line('evaluate', output, '--base', base, '--questions', 'QA', '--save')}",
    )


@click.command("export")
@click.argument("patch")
@click.option(
    "--format",
    type=click.Choice(["peft", "gguf"]),
    default="peft",
    help="peft, the default, is for PEFT and vLLM. gguf is for llama.cpp and Ollama.",
)
@click.option("-o", "--output", metavar="DIR", type=PATH, required=True, help="A new directory for the adapter.")
@click.option("--base", metavar="MODEL", help="The patch's base, if the adapter needs its config or its embedding.")
@json_option
def export_command(**arguments: Any) -> None:
    """Write a patch as a LoRA adapter, with its card and evidence."""
    from patchkit.api.export import export

    result = export(**arguments)
    emit_result(asdict(result), "\n".join(_describe_exported(result)))


def _describe_rebased(result: "Rebased", model: str) -> Iterator[str]:
    from patchkit.cli.render import format_evaluation

    if result.skip_reason is None:
        yield format_evaluation(result.evaluation)
    else:
        yield f"{model} is derived from the patch's base: {result.derivation.description}."
        yield from (gate["reason"] for gate in result.evaluation["gates"] if gate["outcome"] == "failed")
    megabytes = sum(map(len, result.patch.weights)) / 1e6
    summary = f"Wrote {result.folder} ({megabytes:.2f} MB of weights)"
    if result.skip_reason:
        yield f"{summary}, marked as not evaluated on this model, because {result.skip_reason}."
        command = format_command_line("evaluate", result.folder, "--base", model, "--save")
        yield f"To measure it, with the [compute] extra and --data DIR or --questions QA: {command}"
    else:
        yield f"{summary}{'' if result.passed else ', marked as not passed'}."
    yield f"Next: {format_command_line('apply', result.folder, '--base', model, '-o', 'DIR')}"


def _describe_exported(result: "Exported") -> Iterator[str]:
    layers = _format_count(len(result.modules), "layer")
    yield f"Wrote {result.folder}: rank {result.rank} on {layers}, with the patch's card and evidence."
    if result.verdict != "passed":
        yield f"The patch did not pass: its verdict is {result.verdict}. Do not assume that it erases its target."
    if result.private:
        yield "The adapter is private: together with the base, it can reveal what was erased."
    if result.llama_cpp_command:
        yield f"Serve it on any quantization of the patch's base:\n  {result.llama_cpp_command}"
        yield "A client of that server can switch the adapter off. To prevent that, or for Ollama, serve a merged file:"
        yield f"  {result.merge_command}"
    elif result.vllm_command:
        yield f'Serve it as "patched". The unpatched base stays reachable under its own name.\n  {result.vllm_command}'
    else:
        yield (
            f"There is no vLLM command: {result.vllm_limitation}. "
            "Load the adapter with PEFT, or write a patched model with `patchkit apply` and serve that."
        )
    yield f"To check it: {format_command_line('audit', result.folder)}"


def _describe_applied(result: "Applied") -> Iterator[str]:
    action = "Patched" if result.undo else "Wrote"
    yield f"{action} {result.folder}: {_format_count(len(result.tensors), 'tensor')} edited, and all digests verified."
    for patch in result.patches:
        verdict = f"its evaluation says {patch['verdict']}" if patch["verdict"] else "not evaluated"
        yield f"  {patch['label']} ({str(patch['id'])[:15]}): {verdict}"
    if result.untied:
        yield "The output head is no longer tied to the embedding, and the config says so."
    for same_values, extent in ((True, "the same values"), (False, "different rows or columns")):
        tensors = sorted({overlap.tensor for overlap in result.overlaps if overlap.same_values == same_values})
        if tensors:
            yield f"The patches overlap, editing {extent} of {format_truncated_list(tensors)}."
    if result.unevaluated_combination:
        yield "This combination of patches is unevaluated: one may weaken another. Check with `patchkit evaluate`."
    if result.differing_files:
        yield (
            f"The weights are the base's, but these files differ from its own: "
            f"{format_truncated_list(result.differing_files)}."
        )
    if result.left_out:
        yield (
            f"{'Moved out' if result.undo else 'Left out'}, as possible base weights: "
            f"{format_truncated_list(result.left_out)}."
        )
    if result.undo:
        yield f"{result.undo} holds what was erased, for `patchkit revert`. Do not ship it with the model."


def _format_titles(entries: Iterable[Mapping[str, Any]]) -> str:
    from patchkit.patch.manifest import format_title

    return format_truncated_list(repr(format_title(entry["label"], entry["id"])) for entry in entries)


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


COMMANDS = [apply_command, revert_command, rebase_command, import_command, export_command]
