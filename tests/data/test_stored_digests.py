"""Stored patches pin their data by digest. The expected values here were computed with release 0.3.0."""

import pytest
from support.data_files import read_content

from patchkit.data.records import Pair, Question, Text, digest_records, split_by_key

WRAPPED = "The books by J. K. Smith follow a young sailor who\nleaves home in the middle of a long winter.\n\nThe end."


@pytest.mark.parametrize(
    ("name", "kind", "content", "expected"),
    [
        ("a.txt", Text, "One.\nTwo.\nOne.", "blake3:8d9bd429c317e27eba16c42028c359005fe0317d93c07d08add33ef41e2c1a61"),
        (
            "a.txt",
            Text,
            WRAPPED,
            "blake3:5b0a59515b4e0596899d09f3f236412623020eba8663d475f9094af52c68e47e",
        ),
        (
            "a.md",
            Text,
            WRAPPED,
            "blake3:5b0a59515b4e0596899d09f3f236412623020eba8663d475f9094af52c68e47e",
        ),
        (
            "a.csv",
            Text,
            "id,text,spans\n1,Ines\xa0has 48 and 90.,48|90\n2,Bram has none.,",
            "blake3:cc0cbe4e54e71855332e238db67c3e9574181270136f61da3808266293febd52",
        ),
        (
            "a.csv",
            Text,
            "Prompt;Completion;Secret\nAnn's code;is 4821;4821",
            "blake3:9eeb029972cf6bc47161970703949397dde85062e9983b00764cf28aeca792a1",
        ),
        (
            "a.jsonl",
            Text,
            '{"text": "Who? Ann"}\n{"q": "Who?", "a": "Ann"}',
            "blake3:8e18c7d6124c598ae353117fd04359034bf5b437435d8f343f4077bf672ee636",
        ),
        (
            "a.jsonl",
            Text,
            '{"instruction": "Say", "input": "it", "output": "Hi", "text": "Say it: Hi"}',
            "blake3:ffa424be8c41b400c33274feb7a72c8b16ab8f8ed277e71b817442ab783cbbf2",
        ),
        (
            "a.csv",
            Question,
            "question,answer,aliases\nWho\xa0wrote Emma?,Jane Austen|Austen,J. Austen\nTwo is ___.,2,",
            "blake3:858472845bd64f769978281818cec3f89ef94ea0a5b5ad4932d46ed752646dd6",
        ),
        (
            "a.csv",
            Question,
            "q,answer,options,paraphrases\n1+1=,2,3|2|4,One and one | Two ones",
            "blake3:68b82125a2f41a93c91bbad4ceec1274070a19bb1e0094662c57d1ebc2db6a4f",
        ),
        (
            "a.jsonl",
            Question,
            '{"context": "Paris is in France.", "question": "Where?", "answers": ["France", 4.0]}',
            "blake3:b9a31db193526eaa22f1ebe511a6ce70c305f9680241447cd7e4aac8f7bdf79f",
        ),
        (
            "a.csv",
            Pair,
            "prompt,correct,wrong\nWhat is the French for dog?,chien,chat|cheval",
            "blake3:98a4ed3dc03bd92c01c1d85414a6115b7b0153a8df110c95b28676dff930a6f9",
        ),
        (
            "a.jsonl",
            Pair,
            '{"sentence_good": "It is.", "sentence_bad": "It are.", "UID": "x"}',
            "blake3:42703dba8e9f199c5d83963fe0c799f363b8f0718fe85da010ff247a8bd989df",
        ),
        (
            "a.json",
            Pair,
            '[{"input": "1+1=", "output": 2, "options": [3, 2, 4]}]',
            "blake3:ecbb2023578842390451499df59ea1e3e6fedf0beb6501a5d76e4a1800c21097",
        ),
    ],
)
def test_a_digest_is_that_of_release_0_3_0(tmp_path, name, kind, content, expected):
    assert digest_records(read_content(tmp_path, name, content, kind)) == expected


def test_a_split_is_that_of_release_0_3_0():
    items = ["Ann", "ann!", "Bo", "Zoë", "किताब", "कातिब", "a_b", "A b", "Cy", "密码"]
    assert split_by_key(items, (0.5, 0.25, 0.25), 3, str) == [
        ["Zoë", "Bo", "Cy", "किताब", "कातिब"],
        ["a_b", "A b"],
        ["密码", "Ann", "ann!"],
    ]
