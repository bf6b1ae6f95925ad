"""Recognizing a copy of a patch's base, and carrying edits to it."""

import numpy as np
import pytest
from support.checkpoints import DOWN, EMBEDDING, HEAD, write_checkpoint

from patchkit.checkpoint.derivation import check_derivation
from patchkit.checkpoint.edit_transfer import transfer_edits
from patchkit.checkpoint.fingerprint import compute_fingerprint
from patchkit.checkpoint.patch_builder import build_patch
from patchkit.checkpoint.reader import Checkpoint
from patchkit.errors import BaseMismatch, InvalidInput
from patchkit.patch.arithmetic import apply_edits
from patchkit.patch.edits import AddRows, Replace, Untie, group_by_tensor
from patchkit.patch.tensorfile import get_numpy_dtype

UP = "layers.0.mlp.up_proj.weight"
SHAPES = {EMBEDDING: (40, 32), DOWN: (32, 48), UP: (48, 32), "layers.0.self_attn.q_proj.weight": (32, 32)}
COLUMNS = np.array([1, 5])


def draw_tensors(seed, scale=1.0):
    generator = np.random.default_rng(seed)
    return {name: generator.normal(0, scale, shape).astype(np.float32) for name, shape in SHAPES.items()}


BASE = draw_tensors(0)
FINE_TUNED = {name: BASE[name] + change for name, change in draw_tensors(1, 0.2).items()}
COLUMN_EDIT = AddRows(DOWN, 1, COLUMNS, np.ones((2, 32), np.float32))


def cast_tensors(tensors, dtype):
    return {name: tensor.astype(get_numpy_dtype(dtype)) for name, tensor in tensors.items()}


@pytest.fixture
def write_model(tmp_path):
    def write(tensors):
        config = {"model_type": "llama", "vocab_size": len(tensors[EMBEDDING])}
        return Checkpoint(write_checkpoint(tmp_path / str(len(list(tmp_path.iterdir()))), tensors, config))

    return write


def raise_missing_base():
    raise InvalidInput("Give --base.")


@pytest.fixture(params=["weights", "fingerprint"])
def check_model(request, write_model):
    """Check tensors against BASE, with either the base or only its fingerprint."""
    base = write_model(BASE)
    patch = build_patch(base, "test", [COLUMN_EDIT])

    def check(tensors):
        if request.param == "weights":
            derivation = check_derivation(patch, write_model(tensors), None, lambda: base)
        else:
            fingerprint = compute_fingerprint(base, patch.results)
            derivation = check_derivation(patch, write_model(tensors), fingerprint, raise_missing_base)
        assert derivation.method == request.param
        return derivation

    return check


@pytest.mark.parametrize(
    "tensors",
    [
        FINE_TUNED,
        cast_tensors(BASE, "BF16"),
        FINE_TUNED | {EMBEDDING: np.vstack([FINE_TUNED[EMBEDDING], BASE[EMBEDDING][:3]])},
        FINE_TUNED | {HEAD: BASE[EMBEDDING]},
    ],
    ids=["fine-tuned", "downcast", "added tokens", "untied"],
)
def test_a_derived_model_is_accepted(check_model, tensors):
    assert check_model(tensors).correlation > 0.9


def test_an_independent_model_is_refused_with_its_correlation(check_model):
    with pytest.raises(BaseMismatch, match=r"not derived.*median correlation of -?0\.[01]"):
        check_model(draw_tensors(2))


def test_a_common_mean_is_not_mistaken_for_derivation(write_model):
    base = write_model({name: tensor + 10 for name, tensor in BASE.items()})
    model = write_model({name: tensor + 10 for name, tensor in draw_tensors(2).items()})
    with pytest.raises(BaseMismatch, match="not derived"):
        check_derivation(build_patch(base, "test", [COLUMN_EDIT]), model, None, lambda: base)


def test_a_model_whose_edited_neurons_were_permuted_is_refused(check_model):
    with pytest.raises(BaseMismatch, match=f"tensors that the patch edits.*{DOWN}"):
        check_model(FINE_TUNED | {DOWN: np.roll(BASE[DOWN], 7, axis=1)})


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (BASE | {UP: BASE[UP][:40]}, f"other shapes for {UP}"),
        ({name: BASE[name] for name in (EMBEDDING, DOWN, UP)}, "lacks layers.0.self_attn"),
        (BASE | {"layers.1.mlp.up_proj.weight": BASE[UP]}, "also has layers.1"),
    ],
)
def test_another_layout_is_refused(check_model, tensors, message):
    with pytest.raises(BaseMismatch, match=message):
        check_model(tensors)


def test_without_base_or_fingerprint_only_equal_digests_show_derivation(write_model):
    rounded = cast_tensors(BASE, "BF16")
    patch = build_patch(write_model(rounded), "test", [COLUMN_EDIT])

    def check_tensors(tensors):
        return check_derivation(patch, write_model(tensors), None, raise_missing_base).description

    assert "its tensors have exactly the base's digests" in check_tensors(cast_tensors(rounded, "F32"))
    assert check_tensors(rounded | cast_tensors({UP: FINE_TUNED[UP]}, "BF16")).startswith("3 of its 4")
    with pytest.raises(InvalidInput, match=r"Cannot tell.*1 of its 4.*Give --base"):
        check_tensors(FINE_TUNED | {EMBEDDING: rounded[EMBEDDING]})


def test_stored_fingerprints_keep_their_meaning(write_model):
    values = (np.arange(40 * 32, dtype=np.float32) * 37 % 101).reshape(40, 32)
    fingerprint = compute_fingerprint(write_model({EMBEDDING: values}), [])
    assert fingerprint == {EMBEDDING: "c4263b64e1317340d40d52580f1326cfa4a372c3e567c35a309fefb47a5410c4"}


def compute_changes(model, edits, names):
    """Return what `edits` add to each of `names`, where a tied head has the embedding's edits."""
    build_patch(model, "test", edits)
    groups = group_by_tensor(edit for edit in edits if not isinstance(edit, Untie))
    if HEAD not in model.base.tensors and not any(isinstance(edit, Untie) for edit in edits):
        groups[HEAD] = groups.get(EMBEDDING, [])
    tensors = {name: model.read(name if name in model.tensors else EMBEDDING) for name in names}
    return {name: apply_edits(tensor, groups.get(name, [])) - tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("edited_name", [EMBEDDING, HEAD])
@pytest.mark.parametrize("is_model_tied", [True, False])
@pytest.mark.parametrize("is_base_tied", [True, False])
def test_the_head_and_the_embedding_change_as_in_the_base(write_model, is_base_tied, is_model_tied, edited_name):
    head = {HEAD: BASE[EMBEDDING] + 0.01}
    base = write_model(BASE | ({} if is_base_tied else head))
    model = write_model(FINE_TUNED | ({} if is_model_tied else head))
    patch = build_patch(base, "test", [AddRows(edited_name, 0, COLUMNS, np.ones((2, 32), np.float32))])
    expected = compute_changes(base, patch.edits, (EMBEDDING, HEAD))
    changes = compute_changes(model, transfer_edits(patch, model, raise_missing_base), (EMBEDDING, HEAD))
    for name in (EMBEDDING, HEAD):
        np.testing.assert_allclose(changes[name], expected[name], atol=1e-5)


@pytest.mark.parametrize("indices", [COLUMNS, None], ids=["columns", "whole tensor"])
def test_a_replacement_is_carried_as_a_difference(write_model, indices):
    base = write_model(BASE)
    model = write_model(FINE_TUNED)
    values = BASE[DOWN] + 1 if indices is None else BASE[DOWN].T[indices] + 1
    patch = build_patch(base, "test", [Replace(DOWN, np.ascontiguousarray(values), 1, indices)])
    edits = transfer_edits(patch, model, lambda: base)
    expected = compute_changes(base, patch.edits, [DOWN])[DOWN]
    np.testing.assert_allclose(compute_changes(model, edits, [DOWN])[DOWN], expected, atol=1e-5)
    assert edits[0].values.nbytes == values.nbytes
    with pytest.raises(InvalidInput, match=f"replaces values in {DOWN}.*Give --base"):
        transfer_edits(patch, model, raise_missing_base)


def test_a_zeroed_neuron_stays_zero(write_model):
    base = write_model(BASE)
    values = np.stack([np.zeros(32, np.float32), BASE[DOWN][:, 5] + 1])
    patch = build_patch(base, "test", [Replace(DOWN, values, 1, COLUMNS)])
    patched = apply_edits(FINE_TUNED[DOWN], transfer_edits(patch, write_model(FINE_TUNED), lambda: base))
    assert not patched[:, 1].any()
    np.testing.assert_allclose(patched[:, 5], FINE_TUNED[DOWN][:, 5] + 1, atol=1e-5)


def test_a_replacement_is_carried_to_an_upcast_copy_without_the_base(write_model):
    rounded = cast_tensors(BASE, "BF16")
    values = FINE_TUNED[DOWN].astype(get_numpy_dtype("BF16"))
    patch = build_patch(write_model(rounded), "test", [Replace(DOWN, values)])
    (edit,) = transfer_edits(patch, write_model(cast_tensors(rounded, "F32")), raise_missing_base)
    assert edit.values.dtype == np.float32
    np.testing.assert_array_equal(edit.values, values.astype(np.float32))
