"""Applying patches to a new directory."""

import errno
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support.arithmetic import apply_definition
from support.checkpoints import (
    DOWN,
    EMBEDDING,
    HEAD,
    QUERY,
    VOCAB,
    WIDTH,
    build_llama_tensors,
    build_low_rank_edit,
    build_neuron_edit,
    draw_random_array,
    make_patch,
    read_file_bytes,
    read_stored_tensors,
    write_checkpoint,
    write_llama,
)

from patchkit.checkpoint import writer
from patchkit.checkpoint.apply import apply
from patchkit.checkpoint.patch_builder import build_patch
from patchkit.checkpoint.reader import Checkpoint
from patchkit.checkpoint.record import RECORD_FILE, read_record
from patchkit.checkpoint.resolve import load
from patchkit.errors import BaseMismatch, InvalidInput, Refused
from patchkit.patch.arithmetic import apply_edits
from patchkit.patch.edits import AddRows, LowRank, Replace, Untie
from patchkit.patch.manifest import assemble_patch
from patchkit.patch.store import write_patch
from patchkit.storage.atomic import create_directory_atomically


@pytest.fixture
def base(tmp_path):
    return write_llama(tmp_path / "base", "BF16")


@pytest.fixture
def patch(tmp_path, base):
    return make_patch(tmp_path / "patch", base, [build_neuron_edit(), build_low_rank_edit()])


def build_token_edit(tensor, seed=5):
    return AddRows(tensor, 0, np.array([3]), draw_random_array(1, WIDTH, seed=seed))


def build_column_replacement(index):
    return Replace(DOWN, draw_random_array(1, WIDTH, seed=index, dtype="BF16"), 1, np.array([index]))


def convert_to_bytes(tensors):
    return {key: tensor.tobytes() for key, tensor in tensors.items()}


def save_patch(patch, directory):
    with create_directory_atomically(directory) as temporary_directory:
        write_patch(patch, temporary_directory)
    return directory


@pytest.mark.parametrize("dtype", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("shards", [1, 3])
def test_edited_tensors_change_and_everything_else_keeps_its_bytes(tmp_path, dtype, shards):
    dropped = {
        "mtp.fc.weight": draw_random_array(2, 3),
        "model.layers.0.self_attn.rotary_emb.inv_freq": draw_random_array(2),
        "none": draw_random_array(0),
    }
    base = write_llama(tmp_path / "base", dtype, shards=shards, extra=dropped)
    edits = [build_neuron_edit(), build_low_rank_edit()]
    before = read_file_bytes(base)

    apply(make_patch(tmp_path / "patch", base, edits), base, tmp_path / "out")

    expected = read_stored_tensors(base)
    expected |= {f"model.{edit.tensor}": apply_edits(expected[f"model.{edit.tensor}"], [edit]) for edit in edits}
    assert (
        convert_to_bytes(read_stored_tensors(tmp_path / "out"))
        == convert_to_bytes(expected)
        != convert_to_bytes(read_stored_tensors(base))
    )
    after = read_file_bytes(tmp_path / "out")
    assert after.keys() == {*before, RECORD_FILE}
    assert all(after[name] == before[name] for name in before if not name.endswith((".safetensors", "README.md")))
    assert read_file_bytes(base) == before


def test_side_files_are_kept_and_stale_weights_are_left_out(tmp_path, base, patch):
    side = ["LICENSE", "tokenizer.model", "training_args.bin", "templates/tools.jinja", "original/params.json"]
    stale = ["pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.safetensors", "q4.GGUF"]
    stale += ["original/consolidated.00.pth", "onnx/model.onnx_data", ".git/lfs/objects/ab", "export/m.onnx.data"]
    for name in side + stale:
        (base / name).parent.mkdir(parents=True, exist_ok=True)
        (base / name).write_text(name)

    result = apply(patch, base, tmp_path / "out")

    files = read_file_bytes(tmp_path / "out")
    assert all(files[name] == name.encode() for name in side)
    assert not files.keys() & set(stale)
    assert len(result.left_out) == len(stale)


def test_a_base_that_was_saved_again_is_accepted_and_the_difference_reported(tmp_path, base, patch):
    tensors = {key.removeprefix("model."): tensor for key, tensor in read_stored_tensors(base).items()}
    tensors |= {HEAD: tensors[EMBEDDING], "layers.0.attn.masked_bias": draw_random_array()}
    resaved = write_checkpoint(tmp_path / "resaved", tensors, {"model_type": "llama"}, shards=2)
    result = apply(patch, resaved, tmp_path / "out")
    assert result.identity == load(patch).manifest["result"]["identity"]
    assert result.differing_files == ["config.json"]


def test_any_model_type_and_stacked_experts_can_be_patched(tmp_path):
    base = write_checkpoint(tmp_path / "base", {"experts": draw_random_array(3, 4, 5)}, {"model_type": "novel"})
    edit = AddRows("experts", 1, np.array([2]), draw_random_array(1, 3, 5))
    apply(make_patch(tmp_path / "patch", base, [edit]), base, tmp_path / "out")
    expected = draw_random_array(3, 4, 5)
    expected[:, 2] += edit.values[0]
    assert np.array_equal(read_stored_tensors(tmp_path / "out")["experts"], expected)


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("stored_twice", [False, True])
def test_an_edit_to_a_tied_head_unties_it(tmp_path, shards, stored_twice):
    embedding = build_llama_tensors()[f"model.{EMBEDDING}"]
    base = write_llama(tmp_path / "base", shards=shards, extra={HEAD: embedding} if stored_twice else {})
    apply(make_patch(tmp_path / "patch", base, [build_token_edit(HEAD)]), base, tmp_path / "out")

    out = Checkpoint(tmp_path / "out")
    assert out.config == Checkpoint(base).config | {"tie_word_embeddings": False}
    assert np.array_equal(out.read(EMBEDDING), embedding)
    assert np.array_equal(out.read(HEAD), apply_edits(embedding, [build_token_edit(HEAD)]))
    if shards > 1:
        index = json.loads((out.directory / "model.safetensors.index.json").read_text())
        assert index["weight_map"][HEAD] == out.tensors[HEAD].path.name
        assert index["metadata"]["total_size"] == sum(
            tensor.nbytes for tensor in read_stored_tensors(out.directory).values()
        )


def test_a_second_copy_of_a_tied_embedding_is_edited_with_it(tmp_path):
    base = write_llama(tmp_path / "base", extra={HEAD: build_llama_tensors()[f"model.{EMBEDDING}"]})
    apply(make_patch(tmp_path / "patch", base, [build_token_edit(EMBEDDING)]), base, tmp_path / "out")
    out = Checkpoint(tmp_path / "out")
    assert out.infos[HEAD] == out.infos[EMBEDDING] != Checkpoint(base).infos[EMBEDDING]
    assert out.config["tie_word_embeddings"]


def test_a_tied_edit_reaches_a_head_that_another_patch_unties(tmp_path, base):
    both = build_token_edit(EMBEDDING)
    head = build_low_rank_edit(HEAD, (VOCAB, WIDTH))
    patches = [make_patch(tmp_path / name, base, [edit]) for name, edit in (("both", both), ("head", head))]
    result = apply(patches, base, tmp_path / "out")
    out = Checkpoint(tmp_path / "out")
    embedding = Checkpoint(base).read(EMBEDDING)
    in_order = [both, head] if result.patches[0]["label"] == "both" else [head, both]
    assert out.read(HEAD).tobytes() == apply_edits(embedding, in_order).tobytes()
    assert out.read(EMBEDDING).tobytes() == apply_edits(embedding, [both]).tobytes()
    assert [overlap.tensor for overlap in result.overlaps] == [HEAD]


def test_patches_compose_in_any_order_and_overlaps_are_reported(tmp_path):
    base = write_llama(tmp_path / "base")
    edits = {
        "a": [build_neuron_edit([1]), build_low_rank_edit()],
        "b": [build_neuron_edit([2]), build_low_rank_edit(seed=7)],
    }
    patches = [make_patch(tmp_path / name, base, group) for name, group in edits.items()]

    result = apply(patches, base, tmp_path / "one")
    apply(patches[::-1], base, tmp_path / "other")

    assert read_file_bytes(tmp_path / "one") == read_file_bytes(tmp_path / "other")
    assert {(overlap.tensor, overlap.same_values) for overlap in result.overlaps} == {(DOWN, False), (QUERY, True)}
    assert result.unevaluated_combination
    assert not apply(patches[0], base, tmp_path / "alone").unevaluated_combination


def test_edits_to_different_experts_do_not_overlap(tmp_path):
    base = write_checkpoint(tmp_path / "base", {"experts": draw_random_array(3, 4, 5)}, {"model_type": "novel"})
    edits = [
        LowRank("experts", draw_random_array(1, 5), draw_random_array(4, 1), expert=0),
        AddRows("experts", 0, np.array([2]), draw_random_array(1, 5), expert=1),
        Replace("experts", draw_random_array(1, 4, 5, seed=1), 0, np.array([1])),
    ]
    patches = [make_patch(tmp_path / str(index), base, [edit]) for index, edit in enumerate(edits)]
    assert [load(patch).manifest["version"] for patch in patches] == [2, 2, 1]
    result = apply(patches, base, tmp_path / "out")
    overlapping_ids = [set(overlap.patches) for overlap in result.overlaps if overlap.same_values]
    assert overlapping_ids == [{load(patches[1]).id, load(patches[2]).id}]
    assert np.array_equal(
        Checkpoint(result.folder).read("experts"), apply_definition(draw_random_array(3, 4, 5), edits)
    )


def test_replacements_compose_only_if_they_are_disjoint(tmp_path, base):
    row = Replace(DOWN, draw_random_array(1, 12, dtype="BF16"), 0, np.array([0]))
    edits = {
        "one": build_column_replacement(1),
        "two": build_column_replacement(2),
        "again": build_column_replacement(1),
        "row": row,
    }
    patches = {name: make_patch(tmp_path / name, base, [edit]) for name, edit in edits.items()}
    for conflicting_name in ("again", "row"):
        with pytest.raises(Refused, match="replace the same values"):
            apply([patches["one"], patches[conflicting_name]], base, tmp_path / "out")
    apply([patches["one"], patches["two"]], base, tmp_path / "out")
    assert Checkpoint(tmp_path / "out").read(DOWN)[:, 2].tobytes() == edits["two"].values.tobytes()


def test_a_patch_is_never_applied_twice(tmp_path, base, patch):
    earlier = load(patch)
    later = build_patch(Checkpoint(base), "later", [*earlier.edits, build_token_edit(EMBEDDING)], [earlier])
    for duplicate in (patch, save_patch(later, tmp_path / "later")):
        with pytest.raises(Refused, match="twice"):
            apply([patch, duplicate], base, tmp_path / "out")

    apply(patch, base, tmp_path / "out")
    with pytest.raises(Refused, match="already holds"):
        apply(patch, tmp_path / "out", tmp_path / "again")
    with pytest.raises(BaseMismatch, match="in one command"):
        apply(tmp_path / "later", tmp_path / "out", tmp_path / "again")
    (tmp_path / "out" / RECORD_FILE).unlink()
    with pytest.raises(Refused, match="already holds"):
        apply(patch, tmp_path / "out", tmp_path / "again")


def test_the_record_follows_a_chain_and_holds_evidence_but_no_paths(tmp_path, base, patch):
    (patch / "evaluation.json").write_text('{"verdict":  "failed"}')
    first = apply(patch, base, tmp_path / "first")
    second_patch = make_patch(tmp_path / "next", first.folder, [build_token_edit(EMBEDDING)])
    second = apply(second_patch, first.folder, tmp_path / "second")

    steps = read_record(second.folder)
    assert [step.base for step in steps] == [Checkpoint(base).base.identity, first.identity]
    assert steps[1].result == Checkpoint(second.folder).base.identity
    assert [step.patches[0].id for step in steps] == [load(patch).id, load(second_patch).id]
    assert steps[0].patches[0].files["evaluation.json"] == '{"verdict":  "failed"}'
    assert first.patches[0]["verdict"] == "failed"
    assert second.unevaluated_combination
    assert str(tmp_path) not in (second.folder / RECORD_FILE).read_text()


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (
            {"model.norm.weight": draw_random_array(WIDTH, dtype="BF16")},
            "other values in norm.weight.*`patchkit rebase`",
        ),
        (
            {
                f"model.{DOWN}": draw_random_array(8, 12, dtype="BF16"),
                f"model.{QUERY}": draw_random_array(8, 8, dtype="BF16"),
            },
            f"{DOWN}, {QUERY}",
        ),
        ({"model.norm.weight": draw_random_array(WIDTH)}, r"norm.weight \(F32, not BF16\)"),
        ({"model.norm.weight": draw_random_array(3, dtype="BF16")}, "other shapes for norm.weight"),
        ({"model.more": draw_random_array(1)}, "also has more"),
        ({HEAD: draw_random_array(VOCAB, WIDTH, seed=9, dtype="BF16")}, f"other values in {HEAD}"),
    ],
)
def test_a_wrong_base_is_named_by_its_tensors_and_nothing_is_left(tmp_path, patch, extra, message):
    wrong = write_llama(tmp_path / "wrong", "BF16", extra=extra)
    with pytest.raises(BaseMismatch, match=message):
        apply(patch, wrong, tmp_path / "out")
    assert {path.name for path in tmp_path.iterdir()} == {"base", "patch", "wrong"}


@pytest.mark.parametrize("combined", [False, True])
def test_a_false_result_digest_is_rejected(tmp_path, base, patch, combined):
    misstated = assemble_patch(
        "misstated", load(patch).base, [build_neuron_edit(seed=8)], {DOWN: load(patch).results[DOWN]}
    )
    with pytest.raises(InvalidInput, match=f"'misstated' does not give the result that it promises for {DOWN}"):
        apply([save_patch(misstated, tmp_path / "misstated"), *([patch] if combined else [])], base, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_full_disk_leaves_no_partial_directory(tmp_path, base, patch, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(writer.shutil, "copyfile", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        apply(patch, base, tmp_path / "out")
    assert {path.name for path in tmp_path.iterdir()} == {"base", "patch"}


def test_the_output_is_never_the_base_or_inside_it(base, patch):
    for output, message in ((base, "already exists"), (base / "out", "inside the base")):
        with pytest.raises(Refused, match=message):
            apply(patch, base, output)
    with pytest.raises(InvalidInput, match="either"):
        apply(patch, base)


def test_edits_that_change_nothing_are_rejected(base):
    tiny = AddRows(DOWN, 1, np.array([0]), np.full((1, WIDTH), 1e-12, np.float32))
    for edits in ([], [tiny], [Untie(HEAD, EMBEDDING)]):
        with pytest.raises(InvalidInput, match=r"changes? nothing"):
            build_patch(Checkpoint(base), "none", edits)


def test_a_large_patch_is_applied_without_torch_and_without_holding_it_in_memory(tmp_path):
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    size = 96 * 2**20
    zeros = np.zeros((size // 4096, 1024), np.float32)
    base = write_checkpoint(tmp_path / "base", {"w": zeros}, {"model_type": "novel"})
    patch = make_patch(tmp_path / "patch", base, [Replace("w", zeros + 1)])
    script = """
import re, sys
from patchkit.checkpoint.apply import apply
get_peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
before = get_peak()
apply(*sys.argv[1:])
print(get_peak() - before, "torch" in sys.modules)
"""
    growth, torch = subprocess.check_output([sys.executable, "-c", script, patch, base, tmp_path / "out"]).split()
    shutil.rmtree(tmp_path)
    assert int(growth) < size / 2
    assert torch == b"False"
