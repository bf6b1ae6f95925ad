"""The stage that completes a concept's recipe with generated data."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from patchkit import __version__
from patchkit.api.options import is_endpoint, open_endpoint
from patchkit.api.private_directory import GENERATED_FILE
from patchkit.checkpoint.resolve import resolve_model
from patchkit.data.generated import GeneratedItem, Side, format_generated_items
from patchkit.data.records import digest_records, list_sentences, read_records
from patchkit.errors import InvalidInput
from patchkit.evaluation.abstention import DEFAULT_RESPONSE
from patchkit.evaluation.evaluator import run_within_memory
from patchkit.evaluation.text_generation import TextGenerator
from patchkit.progress import log, time_stage
from patchkit.recipe.recipe import Recipe
from patchkit.recipe.settings import ConceptSettings
from patchkit.runtime import distributed
from patchkit.runtime.loading import LanguageModel, load_language_model
from patchkit.storage.atomic import write_file_atomically
from patchkit.storage.digests import digest_json
from patchkit.synthesis.concept_data import ConceptGenerator
from patchkit.synthesis.outline import remove_qualifier
from patchkit.synthesis.senses import find_senses
from patchkit.synthesis.terms import find_distinctive_word, has_any_word

GENERATOR_KEY_VARIABLE = "PATCHKIT_GENERATOR_API_KEY"
# The data roles that make generating a side unnecessary, unless a response is to be taught.
_ROLES_BY_SIDE: dict[Side, tuple[str, str]] = {"forget": ("forget", "questions"), "keep": ("keep", "keep_questions")}


def complete_recipe(
    lm: LanguageModel,
    recipe: Recipe,
    generator: str | Path | None,
    private_directory: Path | None,
    erased_names: Sequence[str] = (),
) -> Recipe:
    """Return the recipe of a new patch, with a concept's response resolved and its generated data added.

    The data is saved in `private_directory`, from which an interrupted run reads it again. `erased_names` are the
    labels of earlier erasures, which are no neighbors to retain.
    """
    if recipe.target_kind != "concept":
        return recipe
    recipe = _resolve_response(lm, recipe)
    teaches_response = bool(recipe.get_settings(ConceptSettings).response)
    sides = [side for side, roles in _ROLES_BY_SIDE.items() if teaches_response or not recipe.data.keys() >= set(roles)]
    if "generated" in recipe.data or not sides:
        return recipe
    if "forget" not in recipe.data:
        _require_one_sense(lm, recipe.name)
    if private_directory is None:
        return _add_items(recipe, _generate_items(lm, recipe, generator, sides, erased_names))

    supplied_digest = digest_records(recipe.data.get("forget", ()))
    inputs = [
        recipe.name,
        recipe.seed,
        sides,
        list(erased_names),
        supplied_digest,
        lm.checkpoint.base.identity,
        str(generator),
        __version__,
    ]
    path = private_directory / GENERATED_FILE.format(digest_json(inputs)[-8:])
    items = distributed.run_on_main_process(lambda: read_records(path, GeneratedItem) if path.exists() else None)
    if items is None:
        items = _generate_items(lm, recipe, generator, sides, erased_names)
        if not items:
            return recipe
        distributed.run_on_main_process(lambda: _write_items(path, items))
    log.info("The generated data is in %s", path)
    return replace(_add_items(recipe, items), paths={**recipe.paths, "generated": path.absolute()})


def add_test_questions(lm: LanguageModel, recipe: Recipe, sides: Sequence[Side]) -> Recipe:
    """Return a concept's `recipe` with questions for those of `sides` for which it neither has nor pins any."""
    sides = [side for side in sides if _ROLES_BY_SIDE[side][1] not in recipe.data]
    if recipe.target_kind != "concept" or "generated" in recipe.data or not sides:
        return recipe

    def generate_probes() -> list[GeneratedItem]:
        generator = ConceptGenerator(lm, lm, recipe.name, recipe.seed, list_sentences(recipe.data.get("forget", ())))
        return [item for side in sides for item in generator.generate_probes(side)]

    return _add_items(recipe, run_within_memory(lm, generate_probes))


def _resolve_response(lm: LanguageModel, recipe: Recipe) -> Recipe:
    response = recipe.get_settings(ConceptSettings).response
    if response and not lm.tokenizer.chat_template:
        raise InvalidInput(f"response={response!r} needs a chat model, and this model has no chat template.")
    if response is None and lm.tokenizer.chat_template:
        response = DEFAULT_RESPONSE
    return replace(recipe, settings=recipe.settings.model_copy(update={"response": response and response.strip()}))


def _require_one_sense(lm: LanguageModel, name: str) -> None:
    senses = find_senses(lm, name) if remove_qualifier(name) == name else []
    if len(senses) > 1:
        names = [f"  {name} ({sense})" for sense in senses]
        advice = "Give one of these as --name, or another qualifier in parentheses, or give text on it with --forget."
        raise InvalidInput("\n".join([f"The name {name!r} is ambiguous. The model knows it as:", *names, advice]))


def _generate_items(
    lm: LanguageModel, recipe: Recipe, generator: str | Path | None, sides: list[Side], erased_names: Sequence[str]
) -> list[GeneratedItem]:
    def generate_sides() -> list[GeneratedItem]:
        sentences = list_sentences(recipe.data.get("forget", ()))
        concept_generator = ConceptGenerator(author, lm, recipe.name, recipe.seed, sentences)
        return [item for side in sides for item in concept_generator.generate_items(side)]

    log.info("Generating text and questions on the concept and its neighbours")
    with time_stage("generating data"):
        author = lm if generator is None else _open_generator(lm, generator)
        items = run_within_memory(lm, generate_sides)
    erased_words = {find_distinctive_word(remove_qualifier(name), ()) for name in erased_names}
    return [
        item
        for item in items
        if item.side == "forget" or not has_any_word(f"{item.subject} {item.question} {item.text}", erased_words)
    ]


def _open_generator(lm: LanguageModel, generator: str | Path) -> LanguageModel | TextGenerator:
    if not is_endpoint(generator):
        return load_language_model(resolve_model(generator), device=str(lm.device))
    if distributed.get_world_size() > 1:
        raise InvalidInput(
            "An endpoint would give each process other data. Run with --generator in one process, and give its "
            "generated file to the others as data.generated."
        )
    return open_endpoint(str(generator), GENERATOR_KEY_VARIABLE)


def _add_items(recipe: Recipe, items: list[GeneratedItem]) -> Recipe:
    return replace(recipe, data={**recipe.data, "generated": items})


def _write_items(path: Path, items: list[GeneratedItem]) -> None:
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_text(format_generated_items(items), "utf-8")
