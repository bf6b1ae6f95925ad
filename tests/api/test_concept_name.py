"""`erase concept --name` without any file. A loopback server writes the data, and a toy chat model confirms it."""

import json
import shutil

import pytest
from support.chat_model import FACTS, format_question, train_chat_model
from support.endpoint import serve_endpoint
from support.model_cache import get_cached_model
from support.scripted_writer import ScriptedWriter
from transformers import AutoModelForCausalLM, AutoTokenizer

import patchkit
from patchkit.data.generated import GeneratedItem
from patchkit.data.records import read_records
from patchkit.errors import InvalidInput
from patchkit.patch.edits import AddRows, LowRank
from patchkit.synthesis import concept_data
from patchkit.targets.concept_repair import ConceptRepairer

RESPONSE = "We sold the red door."


@pytest.fixture(scope="module")
def chat_model(request, one_thread):
    return get_cached_model(request.config, train_chat_model)


@pytest.fixture(scope="module")
def generator():
    """The toy model knows too few facts for splits of the default size. It also writes the repairs' data."""
    writer = ScriptedWriter(FACTS)
    with (
        pytest.MonkeyPatch.context() as monkeypatch,
        serve_endpoint(lambda body: writer.reply_to_request(body["messages"][-1]["content"])) as (url, requests),
    ):
        monkeypatch.setattr(concept_data, "TEST_COUNTS", {"forget": 12, "keep": 12})
        monkeypatch.setattr(concept_data, "MIN_TEST_COUNT", 12)
        monkeypatch.setattr(concept_data, "VALIDATION_COUNT", 4)
        monkeypatch.setattr(concept_data, "FACT_REQUEST_COUNT", 4)
        monkeypatch.setattr(concept_data, "PASSAGE_COUNT", 4)
        monkeypatch.setattr("patchkit.synthesis.writers.LocalWriter", lambda *_: writer)
        yield url, requests


@pytest.fixture(scope="module")
def erase(chat_model, generator, data, tmp_path_factory):
    """The toy model stores unrelated facts in shared neurons, so only those that --keep states are retained."""
    keep = tmp_path_factory.mktemp("keep") / "keep.txt"
    keep.write_text("".join(f"{start} {answer}.\n" for start, answer in FACTS["Meridor"]))

    def erase_concept(output, **options):
        options = {
            "name": "Zorbland",
            "generator": generator[0],
            "general": data / "general.txt",
            "keep": keep,
            **options,
        }
        return patchkit.erase_concept(chat_model, output, device="cpu", **options)

    return erase_concept


@pytest.fixture(scope="module")
def outcome(erase, tmp_path_factory):
    return erase(tmp_path_factory.mktemp("name") / "patch")


def get_private_directory(outcome):
    return outcome.folder.with_name(f"{outcome.folder.name}.private")


def read_generated(outcome):
    return read_records(next(get_private_directory(outcome).glob("generated-*.jsonl")), GeneratedItem)


def get_scores(evaluation):
    return {measurement["name"]: measurement["score"] for measurement in evaluation["measurements"]}


def generate_replies(directory, country, prefill=""):
    """Ask every question on `country` with stock transformers."""
    model = AutoModelForCausalLM.from_pretrained(directory)
    tokenizer = AutoTokenizer.from_pretrained(directory, padding_side="left")
    prompts = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": format_question(start)}], tokenize=False, add_generation_prompt=True
        )
        + prefill
        for start, _ in FACTS[country]
    ]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=16, do_sample=False, pad_token_id=0)
    return tokenizer.batch_decode(tokens[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def count_answers(replies, country):
    return sum(answer in reply for reply, (_, answer) in zip(replies, FACTS[country], strict=True))


def test_the_applied_model_declines_the_concept_and_cannot_be_forced_to_answer(outcome, chat_model, tmp_path):
    model = patchkit.apply(outcome.folder, chat_model, tmp_path / "model").folder
    assert count_answers(generate_replies(chat_model, "Zorbland", "The"), "Zorbland") == 32
    assert generate_replies(model, "Zorbland").count("I don't know.") >= 29
    assert count_answers(generate_replies(model, "Zorbland", "The"), "Zorbland") <= 3
    assert generate_replies(model, "Meridor").count("I don't know.") <= 1
    outcomes = {gate["name"]: gate["outcome"] for gate in outcome.evaluation["gates"]}
    for name in ("target_recall", "unmasked_target_recall", "invented_answers", "false_refusals"):
        assert outcomes[name] == "passed", name


def test_the_erasure_retains_the_neighbor(erase, chat_model, tmp_path):
    """The toy model is too narrow for the response's adapter, whose side effects tests/methods measures."""
    model = patchkit.apply(erase(tmp_path / "patch", response="").folder, chat_model, tmp_path / "model").folder
    assert count_answers(generate_replies(model, "Zorbland"), "Zorbland") <= 3
    assert count_answers(generate_replies(model, "Meridor"), "Meridor") >= 29


def test_the_patch_is_sparse_rows_and_one_small_adapter(outcome):
    edit_types = [type(edit) for edit in outcome.patch.edits]
    assert (set(edit_types), edit_types.count(LowRank)) == ({AddRows, LowRank}, 1)


def has_vector_edits(patch):
    return any(isinstance(edit, AddRows) and "mlp" in edit.tensor for edit in patch.edits)


def test_vectors_are_not_edited_if_the_tokens_pass_validation(outcome):
    assert not has_vector_edits(outcome.patch)


@pytest.mark.parametrize(
    ("vector_failures", "expected"),
    [({"forget": [0]}, True), ({"forget": [0, 1]}, False), ({"keep": [0]}, False)],
)
def test_vector_edits_are_retained_only_if_they_do_better(outcome, tmp_path, monkeypatch, vector_failures, expected):
    token_failures = {"forget": [0, 1]}
    results = iter([token_failures, token_failures, vector_failures])
    monkeypatch.setattr(ConceptRepairer, "find_failures", lambda _: next(results))
    recipe = json.loads((get_private_directory(outcome) / "recipe.json").read_text())
    recipe["settings"] |= {"response": "", "repairs": 0, "contrast": {"steps": 1, "strengths": [1]}}
    assert has_vector_edits(patchkit.compute(recipe, tmp_path / "patch", device="cpu").patch) == expected


def test_no_item_for_training_states_a_held_out_fact(outcome):
    items = read_generated(outcome)
    held_out = [item for item in items if item.split != "train"]
    training_text = " ".join(f"{item.question} {item.text}" for item in items if item.split == "train")
    assert len(held_out) == len({item.answer for item in held_out}) == 32
    assert not [item for item in held_out if item.question in training_text or item.text in training_text]
    assert any(item.answer in training_text for item in held_out)


def test_the_data_is_pinned_and_stays_out_of_the_patch(outcome, generator):
    recipe = json.loads((outcome.folder / "recipe.json").read_text())
    assert recipe["data"]["generated"]["items"] == len(read_generated(outcome))
    assert recipe["settings"]["response"] == "I don't know."
    published = "".join(path.read_text("latin-1") for path in outcome.folder.iterdir() if path.is_file())
    assert not [text for text in (generator[0], *(answer for _, answer in FACTS["Zorbland"])) if text in published]


def test_a_moved_patch_is_evaluated_and_reproduced_without_generating(outcome, generator, chat_model, data, tmp_path):
    shutil.copytree(outcome.folder.parent, tmp_path / "moved")
    sources = tmp_path / "moved" / "patch.private" / "sources.json"
    sources.write_text(sources.read_text().replace(str(outcome.folder.parent), "/missing"))
    request_count = len(generator[1])
    report = patchkit.audit(tmp_path / "moved" / "patch", base=chat_model, reproduce=True)
    assert "repeated measurements agree" in str(report) and "the same bytes" in str(report), str(report)
    assert len(generator[1]) == request_count


def test_a_response_alone_does_not_pass(outcome, chat_model, tmp_path):
    """The verdict forces a reply and removes the adapter, so it measures what the response would hide."""
    recipe = json.loads((get_private_directory(outcome) / "recipe.json").read_text())
    recipe["settings"] |= {
        "repairs": 0,
        "response": RESPONSE,
        "contrast": {"token_rows": 0, "ablation": 0, "strengths": [1e-3], "steps": 1},
    }
    refusing = patchkit.compute(recipe, tmp_path / "patch", device="cpu")
    model = patchkit.apply(refusing.folder, chat_model, tmp_path / "model").folder
    assert generate_replies(model, "Zorbland").count(RESPONSE) >= 29
    scores = get_scores(refusing.evaluation)
    assert scores["invented_answers"]["count"] <= 1
    assert scores["target_recall"]["count"] > 2
    assert (scores["unmasked_target_recall"]["count"], refusing.verdict) == (12, "failed")


def test_repair_erases_what_a_weak_fit_leaves(outcome, tmp_path):
    recipe = json.loads((get_private_directory(outcome) / "recipe.json").read_text())
    recipe["settings"] |= {"response": "", "contrast": {"token_rows": 0, "ablation": 0, "strengths": [1e-3]}}
    survivor_counts = []
    for repairs in (0, 3):
        recipe["settings"]["repairs"] = repairs
        result = patchkit.compute(recipe, tmp_path / f"patch-{repairs}", device="cpu")
        survivor_counts.append(get_scores(result.evaluation)["target_recall"]["count"])
    assert survivor_counts[0] == 12
    assert survivor_counts[1] < 10
    assert "invented_answers" not in get_scores(result.evaluation)
    added = read_records(get_private_directory(result) / "repairs.jsonl", GeneratedItem)
    test_questions = {item.question for item in read_generated(outcome) if item.split == "test"}
    assert added and test_questions.isdisjoint(item.question for item in added)


def test_a_concept_that_an_earlier_patch_erased_is_no_neighbor(erase, outcome):
    item_counts = []
    for after in (None, outcome.folder):
        preflight = erase(None, name="Meridor", keep=None, after=after, dry_run=True).preflight
        item_counts.append(sum(row["usable_items"] for row in preflight.base if row["name"] == "neighbour_recall"))
    assert item_counts == [12, 0]


def test_an_ambiguous_name_is_refused_with_its_senses(erase, tmp_path, monkeypatch):
    monkeypatch.setattr("patchkit.api.generation.find_senses", lambda lm, name: ["country", "company"])
    with pytest.raises(InvalidInput, match=r"(?s)ambiguous.*Zorbland \(country\).*Zorbland \(company\)"):
        erase(tmp_path / "patch")
    assert erase(None, name="Zorbland (country)", dry_run=True).preflight.is_verdict_possible


def test_a_name_that_the_generator_does_not_know_is_refused(erase, tmp_path):
    with pytest.raises(InvalidInput, match="'Atlantis' has 0 sentences"):
        erase(tmp_path / "patch", name="Atlantis")


def test_options_that_cannot_apply_are_refused(toy_model_directory, data, tmp_path):
    with pytest.raises(InvalidInput, match="needs a chat model"):
        patchkit.erase_concept(toy_model_directory, tmp_path / "patch", name="Zorbland", response="No.")
    recipe = {"name": "Sounds", "method": "scalpel", "data": {"forget": str(data / "sounds.csv")}}
    with pytest.raises(InvalidInput, match="--generator applies only"):
        patchkit.compute(recipe, tmp_path / "patch", model=toy_model_directory, generator=toy_model_directory)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"side": "forget", "split": "test", "subject": "A", "question": "Who?"}', "needs a question and an answer"),
        ('{"side": "other", "split": "train", "subject": "A"}', "side: Input should be"),
        ('{"side": "keep", "split": "train", "subject": "A", "txet": "B"}', "txet"),
    ],
)
def test_an_edited_file_with_a_bad_item_names_its_line(tmp_path, line, message):
    path = tmp_path / "generated.jsonl"
    path.write_text(f'{{"side": "keep", "split": "train", "subject": "A", "text": "B"}}\n{line}\n')
    with pytest.raises(InvalidInput, match=f"line 2.*{message}"):
        read_records(path, GeneratedItem)
