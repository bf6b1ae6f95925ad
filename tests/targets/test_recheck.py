"""Rechecking the earlier erasures of a cumulative patch generates only what their efficacy metrics need."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from patchkit.api import generation
from patchkit.api.preparation import prepare_recipe, recheck_earlier
from patchkit.data.records import Question
from patchkit.evaluation.evaluator import Evaluator
from patchkit.recipe.recipe import parse_recipe
from patchkit.targets import text


@pytest.mark.parametrize(
    ("method", "files", "module", "generator_name"),
    [
        (
            "pisces",
            {"forget": "zorbland.txt", "questions": "zorbland.csv"},
            generation,
            "ConceptGenerator",
        ),
        ("fpga", {"forget": "record-0.csv"}, text, "add_decoys"),
    ],
)
def test_training_data_is_generated_for_a_new_erasure_and_not_for_a_recheck(
    toy_lm, data, monkeypatch, method, files, module, generator_name
):
    generator = Mock(wraps=getattr(module, generator_name))
    monkeypatch.setattr(module, generator_name, generator)
    recipe = parse_recipe({"name": "Earlier", "method": method, "data": files}, data)
    evaluator = Evaluator(recipe.target_kind)
    evaluator.add_questions([Question("We saw the", ("red",))], 0, is_target=True)
    sources = {"id": SimpleNamespace(recipe={}, load=lambda _: recipe)}
    recheck_earlier(toy_lm, None, evaluator, [{"id": "id", "label": "Earlier"}], sources, None)
    evaluator.observe_base(toy_lm)
    _, earlier_measurement, *_ = evaluator.compare_base()
    assert earlier_measurement.name.startswith("earlier_1_target_")
    assert earlier_measurement.score["value"] == 1
    assert generator.call_count == 0

    # A method may run on top of an earlier patch, so its data must be generated before it asks for it.
    target, _ = prepare_recipe(toy_lm, recipe)
    assert generator.call_count == 1
    target.get_training_data()
    assert generator.call_count == 1
