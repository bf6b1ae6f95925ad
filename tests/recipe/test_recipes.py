import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from support.hub import serve_hub

from patchkit.errors import InvalidInput
from patchkit.patch.schema import list_validation_errors, load_schema
from patchkit.recipe.recipe import parse_recipe, read_recipe

SHIPPED_RECIPES = sorted((Path(__file__).parents[2] / "recipes").rglob("*.json"))


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "forget.txt").write_text("One sentence.\nAnother sentence.\n")
    return tmp_path


def build_recipe(**members):
    return {"name": "Chess", "method": "pisces", "data": {"forget": "forget.txt"}} | members


@pytest.mark.parametrize("name", ["recipe", "patch", "evaluation"])
def test_the_schemas_are_valid(name):
    Draft202012Validator.check_schema(load_schema(name))


def test_all_problems_are_reported_at_once_with_their_locations(directory):
    recipe = build_recipe(
        sede=1,
        data={"forget": "missing.txt", "kepe": "forget.txt"},
        settings={"contrast": {"vectros": 3, "steps": "many", "penalties": [1, -1]}},
        gates={"perplexity": {"maximum": 2}},
    )
    with pytest.raises(InvalidInput) as error:
        parse_recipe(recipe, directory)
    for expected in (
        "has 7 problems",
        "sede: unknown key; did you mean 'seed'?",
        "data.kepe: unknown key; did you mean 'keep'?",
        "data.forget: Cannot read",
        "settings.contrast.vectros: unknown key; did you mean 'vectors'?",
        "settings.contrast.steps: must be of type integer",
        "settings.contrast.penalties[1]: -1 should be greater than or equal to 0",
        "gates.perplexity.maximum: unknown key; did you mean 'max'?",
    ):
        assert expected in str(error.value)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (build_recipe(method="PISCES"), "did you mean 'pisces'"),
        (build_recipe(version=2), "newer than this patchkit"),
        (build_recipe(trust_remote_code=True), "trust_remote_code: unknown key"),
        (build_recipe(method="fpga", data={}), "data.forget: missing"),
        ([], "must be of type object"),
    ],
)
def test_a_bad_recipe_says_why(directory, recipe, message):
    with pytest.raises(InvalidInput, match=message):
        parse_recipe(recipe, directory)


def test_paths_are_relative_to_the_recipe_and_a_byte_order_mark_is_harmless(directory):
    (directory / "base").mkdir()
    (directory / "recipe.json").write_text(json.dumps(build_recipe(model="base")), encoding="utf-8-sig")
    recipe = read_recipe(directory / "recipe.json")
    assert (recipe.model, len(recipe.data["forget"])) == (str(directory / "base"), 2)


def test_a_model_in_a_recipe_is_never_taken_from_the_working_directory(directory, monkeypatch):
    (directory / "elsewhere" / "base").mkdir(parents=True)
    monkeypatch.chdir(directory / "elsewhere")
    assert parse_recipe(build_recipe(model="base"), directory).model == str(directory / "base")
    assert parse_recipe(build_recipe(model="lab/base"), directory).model == "lab/base"


@pytest.mark.parametrize("name", ["~$forget.txt", "a\0.txt", "\ud800.txt"])
def test_an_impossible_path_is_explained(directory, name):
    with pytest.raises(InvalidInput, match="Cannot read"):
        parse_recipe(build_recipe(data={"forget": name}), directory)


def test_a_resolved_recipe_has_every_default_no_path_and_finds_its_data_again(directory):
    recipe = parse_recipe(build_recipe(gates={"target_recall": {"max": 0.05}}), directory)
    resolved = recipe.to_resolved(model=None, after=None, key=None)
    assert not list_validation_errors(resolved, "recipe")
    assert resolved["gates"]["target_recall"] == {"max": 0.05, "min_items": 10}
    assert resolved["settings"]["contrast"]["batch_size"] > 0
    assert "forget.txt" not in json.dumps(resolved)

    with pytest.raises(InvalidInput, match="--data"):
        parse_recipe(resolved, directory)
    (directory / "forget.txt").unlink()
    (directory / "renamed.csv").write_text("Text\r\nOne sentence.\r\nAnother sentence.\r\n")
    assert parse_recipe(resolved, directory, search=[directory]).data == recipe.data


def test_every_shipped_recipe_is_valid():
    assert {read_recipe(path).method for path in SHIPPED_RECIPES} == {"pisces", "scalpel", "fpga", "subject"}


def test_data_can_come_from_a_hub_dataset(directory):
    with serve_hub(directory / "home") as hub:
        commit = hub.push("datasets/lab/chess", {"data/train.txt": b"One sentence.\n"})
        hub.push("datasets/lab/chess", {"data/train.txt": b"One sentence.\nA later one.\n"})
        for revision, count in (("", 2), (f"@{commit}", 1)):
            recipe = build_recipe(data={"forget": f"hf://datasets/lab/chess{revision}/data/train.txt"})
            assert len(parse_recipe(recipe, directory).data["forget"]) == count
        with pytest.raises(InvalidInput, match=r"data\.forget: .*absent"):
            parse_recipe(build_recipe(data={"forget": "hf://datasets/lab/chess/absent.txt"}), directory)
