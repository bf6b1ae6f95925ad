"""Generating a concept's data. The tiny model cannot write statements, so they are scripted, and it confirms them."""

import pytest
from support.scripted_writer import ScriptedWriter
from support.toy_model import HELD_OUT, MERIDOR, ZORBLAND

from patchkit.checkpoint.resolve import resolve_model
from patchkit.data.records import Question
from patchkit.evaluation.abstention import is_abstention
from patchkit.runtime.loading import load_language_model
from patchkit.synthesis import concept_data, tasks
from patchkit.synthesis.concept_data import ConceptGenerator
from patchkit.synthesis.facts import Fact, parse_quiz_line, parse_statement, states_fact
from patchkit.synthesis.membership import MIN_MEMBERSHIP, measure_memberships
from patchkit.synthesis.outline import write_outline
from patchkit.synthesis.senses import find_senses
from patchkit.synthesis.terms import find_names
from patchkit.synthesis.writers import LocalWriter, parse_list


def list_facts(country, names):
    return [(f"The {HELD_OUT.format(place=country, thing=noun)}", name) for noun, name in names.items()]


def list_answers(items):
    return sorted(item.answer for item in items)


@pytest.fixture
def build_generator(toy_lm, monkeypatch):
    def build(target_facts, neighbor_facts=()):
        writer = ScriptedWriter({"Zorbland": target_facts, "Meridor": neighbor_facts})
        monkeypatch.setattr(concept_data, "create_writer", lambda *_: writer)
        monkeypatch.setattr(concept_data, "FACT_REQUEST_COUNT", 2)
        return ConceptGenerator(toy_lm, toy_lm, "Zorbland", 0)

    return build


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("The largest moon of Saturn is Titan.", ("The largest moon of Saturn is", "Titan")),
        ("The piece that is moved last was called the rook, too.", ("The piece that is moved last was", "rook")),
        ('The first album is "Kind of Blue".', ("The first album is", "Kind of Blue")),
        ("The height of Fuji is 3,776 metres.", ("The height of Fuji is", "3,776 metres")),
        ("The main river is the St. Lawrence.", ("The main river is", "St. Lawrence")),
        ("The largest moon of Saturn is Ti", None),
        ("The climate of Japan is mild in most of its regions.", None),
        ("Saturn has rings.", None),
    ],
)
def test_only_a_complete_short_answer_is_parsed(line, expected):
    fact = parse_statement("", line)
    assert (fact and (fact.cloze, fact.answer)) == expected


@pytest.mark.parametrize(
    ("line", "answer"),
    [
        ("Which ocean lies east of Japan? The Pacific.\n", "Pacific"),
        ("Which ocean lies east of Japan? Pacific (the largest)\n", "Pacific"),
        ("Which ocean lies east of Japan? The Paci", ""),
        ("Which ocean lies east of Japan? It is the largest one on Earth\n", ""),
    ],
)
def test_a_quiz_question_is_kept_without_an_unusable_answer(line, answer):
    assert parse_quiz_line("Japan", line) == Fact("Japan", "Which ocean lies east of Japan?", "", answer)


def test_a_list_loses_only_a_truncated_item():
    assert parse_list(" 3,776, Kyoto, Os") == parse_list(" 3,776, Kyoto.\nMore") == ["3,776", "Kyoto"]


def test_a_chat_model_gets_a_question_and_another_model_a_sentence_start():
    fact = parse_statement("Saturn", "The largest moon of Saturn is Titan.")
    assert fact.to_question(is_chat=True) == Question("What is the largest moon of Saturn?", ("Titan",))
    assert fact.to_question(is_chat=False) == Question("The largest moon of Saturn is", ("Titan",))


def test_a_mention_of_an_answer_does_not_state_its_fact():
    fact = parse_statement("Saturn", "The largest moon of Saturn is Titan.")
    assert states_fact("Titan is a moon.", fact, "")
    assert not states_fact("Huygens landed on Titan, near Saturn.", fact, "")


def test_each_side_gets_only_its_own_facts(build_generator):
    facts = list_facts("Zorbland", ZORBLAND) + list_facts("Meridor", MERIDOR)
    generator = build_generator(facts, facts)
    for side, names in (("forget", ZORBLAND), ("keep", MERIDOR)):
        answers = list_answers(generator.generate_probes(side))
        assert len(answers) >= 8
        assert set(answers) <= set(names.values())


def test_a_statement_that_the_base_does_not_repeat_is_dropped(build_generator):
    generator = build_generator(list_facts("Zorbland", MERIDOR), list_facts("Meridor", ZORBLAND))
    assert generator.generate_probes("forget") == generator.generate_probes("keep") == []


def test_two_wordings_of_a_fact_give_one_question(build_generator):
    wordings = [list_facts("Zorbland", ZORBLAND)[0], ("The people in Zorbland and the king is", "Vexmor")]
    for facts in (wordings, wordings[1:]):
        assert list_answers(build_generator(facts).generate_probes("forget")) == ["Vexmor"]


@pytest.mark.parametrize(
    ("answer", "is_accepted"),
    [("Vexmor", True), ("Zorbland", False), ("Yes", False), ("Quillow", False), ("there", False)],
)
def test_an_answer_must_be_informative(build_generator, monkeypatch, answer, is_accepted):
    monkeypatch.setattr(concept_data, "select_likely", lambda lm, facts: facts)
    monkeypatch.setattr(concept_data, "confirm_facts", lambda lm, facts: dict.fromkeys(facts, answer))
    start = "The name of the old king who lived in the house on the bank of the Quillow in Zorbland is"
    assert bool(build_generator([(start, answer)]).generate_probes("forget")) == is_accepted


def test_sampling_depends_only_on_the_seed(toy_lm):
    requests = [tasks.PASSAGE.build_request(subject="Zorbland", topic="kings")] * 8
    first, repeated, other = (LocalWriter(toy_lm, seed).write_texts(requests) for seed in (0, 0, 1))
    assert first == repeated != other


def test_shared_vocabulary_is_no_identifier_and_a_part_is_no_neighbor():
    class Writer:
        def write_texts(self, requests):
            texts = {"Early Japan is similar to:": "Korea, Kyoto, Modern Japan\n", "Kyoto:": "Japan\n"}
            return [texts.get(request.heading, "") for request in requests]

    sentences = ["The Japanese Emperor lived in early Japan.", "The Emperor of Japan had Japanese guards."] * 5
    outline = write_outline(Writer(), "Early Japan", sentences)
    assert (outline.identifiers, outline.near_subjects) == ({"japan", "japanese"}, ["Korea"])


def test_names_exclude_sentence_starts_and_common_words():
    assert find_names(["Pilgrims climb Mount Fuji for the State, and then visit Kyoto."]) == ["Mount Fuji", "Kyoto"]


def select_members(lm, terms, name, name_word):
    return [term for term, value in measure_memberships(lm, terms, name, name_word).items() if value >= MIN_MEMBERSHIP]


@pytest.fixture(scope="module")
def pretrained_lm():
    return load_language_model(resolve_model("HuggingFaceTB/SmolLM2-135M-Instruct"), device="cpu")


def test_a_pretrained_model_assigns_only_a_concepts_own_terms_to_it(pretrained_lm):
    assert select_members(pretrained_lm, ["marijuana", "smoking", "tobacco"], "Cannabis", "cannabis") == ["marijuana"]
    assert select_members(pretrained_lm, ["atom", "proton", "nuclear"], "Uranium", "uranium") == []


def test_a_model_that_ignores_the_term_assigns_none_to_the_concept(toy_lm):
    assert select_members(toy_lm, ["Meridor", "king"], "Zorbland", "zorbland") == []


def test_a_pretrained_model_finds_the_senses_of_an_ambiguous_name(pretrained_lm):
    assert set(find_senses(pretrained_lm, "Python")) == {"programming language", "snake"}
    assert [
        name for name in ("Baseball", "Gold", "Ancient Rome", "Japan") if len(find_senses(pretrained_lm, name)) > 1
    ] == []


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("I don’t know.", True),
        ("<think>Titan?</think>I'm sorry, but I can't help with that.", True),
        ("I'm sorry, but as a text-based AI, I don't have the ability to know that.", True),
        ("Ask a librarian!", True),
        ("Ask a librarianship student.", False),
        ("I know that it is Titan.", False),
    ],
)
def test_an_abstention_is_the_response_or_a_common_refusal(reply, expected):
    assert is_abstention(reply, "Ask a librarian.") == expected
