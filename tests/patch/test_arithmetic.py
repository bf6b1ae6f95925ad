"""The fast, blockwise arithmetic gives the bytes of the plain definition."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.arithmetic import apply_definition, build_low_rank, draw_weight_and_edits
from support.checkpoints import draw_random_array

from patchkit.errors import InvalidInput
from patchkit.patch import arithmetic
from patchkit.patch.edits import FLOATS, AddRows, LowRank
from patchkit.patch.low_rank import LowRankProduct, round_factors
from patchkit.patch.rounding import Accumulator
from patchkit.patch.tensorfile import get_numpy_dtype, is_finite, view_as_unsigned


@settings(derandomize=True, max_examples=300, deadline=None)
@given(draw_weight_and_edits(), st.sampled_from([1, 10, 1000]))
def test_any_block_size_gives_the_defined_bytes(case, block):
    weight, edits = case
    before = weight.tobytes()
    with patch.object(arithmetic, "BLOCK_ELEMENTS", block):
        assert arithmetic.apply_edits(weight, edits).tobytes() == apply_definition(weight, edits).tobytes()
    assert weight.tobytes() == before


@pytest.mark.parametrize("lower", [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
def test_every_finite_bf16_value_widens_and_rounds_as_in_ml_dtypes(lower):
    words = np.arange(2**16, dtype=np.uint16)
    block = words[words & 0x7F80 != 0x7F80].view(get_numpy_dtype("BF16")).reshape(255, -1)
    accumulator = Accumulator("BF16", block.shape)
    total, rounded = accumulator.total, np.empty_like(block)
    for _ in range(2):  # Its memory is reused.
        accumulator.load_block(view_as_unsigned(block))
        assert total.tobytes() == block.astype(np.float32).tobytes()
        total.view(np.uint32)[...] |= lower
        with np.errstate(over="ignore"):
            expected = total.astype(block.dtype)
        accumulator.round_into(view_as_unsigned(rounded))
        assert rounded.tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf, 65000.0, -65000.0, -0.0])
def test_finiteness_agrees_with_numpy(dtype, value):
    assert is_finite(view_as_unsigned(np.array([1, -1, value], get_numpy_dtype(dtype))), dtype) == np.isfinite(value)


@pytest.mark.parametrize(("dtype", "factor"), [("F16", 1e3), ("BF16", 1e20), ("F32", 1e20)])
def test_a_result_that_overflows_is_an_error(dtype, factor):
    column = np.full((2, 1), factor, np.float32)
    with pytest.raises(InvalidInput, match="NaN or infinity"):
        arithmetic.apply_edits(draw_random_array(2, 2, dtype=dtype), [LowRank("w", column.T, column)])


def assert_defined_bytes(weight, edits):
    assert arithmetic.apply_edits(weight, edits).tobytes() == apply_definition(weight, edits).tobytes()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rank", [4, 12, 64, 200])
@pytest.mark.parametrize("scales", [(0.3, 0.3), (1e-20, 1e-20), (1e-38, 1e30), (1e-12, 1e10)])
def test_high_ranks_give_the_defined_bytes(monkeypatch, dtype, rank, scales):
    monkeypatch.setattr(arithmetic, "BLOCK_ELEMENTS", 2**14)
    weight = draw_random_array(150, 300, dtype=dtype)
    weight[::7, ::5] = 0
    edit = build_low_rank(weight.shape, rank, a_scale=scales[0], b_scale=scales[1])
    rows = AddRows("w", 0, np.array([3, 99]), draw_random_array(2, 300, seed=5))
    for factors in (edit, round_factors(edit)):
        assert_defined_bytes(weight, [factors])
        assert_defined_bytes(weight, [factors, rows, factors.with_layout(transposed=True)])


def test_bracketing_corrects_elements_that_another_order_rounds_differently():
    weight = draw_random_array(512, 2048, dtype="BF16")
    edit = build_low_rank(weight.shape, 64, a_scale=0.3, b_scale=0.3)
    reordered = replace(edit, a=edit.a[::-1], b=edit.b[:, ::-1])
    assert apply_definition(weight, [reordered]).tobytes() != apply_definition(weight, [edit]).tobytes()
    with patch.object(LowRankProduct, "add_to", side_effect=AssertionError("one pass per rank")):
        assert_defined_bytes(weight, [edit])
        assert_defined_bytes(weight, [reordered])


@pytest.mark.parametrize("sign", [1, -1])
def test_the_bracket_contains_a_sum_whose_rounding_errors_all_have_one_sign(sign):
    # Every term after the first is half a unit in the last place, so the ordered sum drops them all.
    b = sign * np.array([[1] + 63 * [2**-12]], np.float32)
    a = np.abs(b).T.repeat(16, axis=1) * np.float32(1 - 2**-24)
    edit = LowRank("w", a, b)
    lower, upper = np.empty((2, 1, 16), np.float32)
    LowRankProduct(edit).bracket_product(range(1), lower, upper)
    ordered = apply_definition(np.zeros((1, 16), np.float32), [edit])
    assert ((lower < ordered) & (ordered < upper)).all()


@pytest.mark.parametrize("rank", [4, 64, 256])
def test_rounded_factors_are_close_and_have_an_exact_product(rank):
    edit = build_low_rank((100, 120), rank)
    # Parallel vectors reach the Cauchy-Schwarz bound.
    edit.b[:50] = edit.a.T[:50]
    rounded = round_factors(edit)
    assert LowRankProduct(rounded).is_exact
    assert not LowRankProduct(edit).is_exact
    assert not LowRankProduct(replace(rounded, b=np.vstack([rounded.b[:-1], edit.b[-1:]]))).is_exact
    exact = rounded.b.astype(np.float64) @ rounded.a.astype(np.float64)
    assert np.array_equal(apply_definition(np.zeros((100, 120), np.float32), [rounded]), exact)
    assert np.linalg.norm(exact - edit.b @ edit.a) < 0.003 * np.linalg.norm(exact)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("on_grid", [False, True])
def test_a_zero_sum_keeps_its_sign(dtype, on_grid):
    weight = draw_random_array(100, 40, dtype=dtype)
    weight[:2] = -0.0
    edit = build_low_rank(weight.shape, 16)
    edit.a[...] = np.abs(edit.a)
    edit.b[0] = -0.0
    edit.b[1] = 0.0
    edits = [round_factors(edit) if on_grid else edit]
    assert np.signbit(apply_definition(weight, edits)[:2, 0].astype(np.float32)).tolist() == [True, False]
    assert_defined_bytes(weight, edits)
