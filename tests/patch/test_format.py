"""Every format version is frozen, and docs/format.md is enough to read it."""

import itertools
import json
import re
import struct
from pathlib import Path

import pytest
from blake3 import blake3

from patchkit.checkpoint.apply import apply
from patchkit.checkpoint.reader import Checkpoint
from patchkit.checkpoint.resolve import load
from patchkit.patch.manifest import assemble_patch

FIXTURES = Path(__file__).parents[1] / "fixtures"
CASES = [
    ("v1", "adapter", ["adapter"]),
    ("v1", "edits", ["edits"]),
    ("v1", "together", ["edits", "adapter"]),
    ("v2", "experts", ["experts"]),
]


def read_expected(version):
    return json.loads((FIXTURES / version / "expected.json").read_bytes())


@pytest.mark.parametrize(("version", "case", "names"), CASES)
def test_frozen_patches_still_give_the_same_model(version, case, names, tmp_path):
    apply([FIXTURES / version / name for name in names], FIXTURES / version / "base", tmp_path / "out")
    assert Checkpoint(tmp_path / "out").base.identity == read_expected(version)[case]["identity"]


def test_frozen_patches_retain_their_ids_and_cover_every_kind():
    patches = {name: load(FIXTURES / "v1" / name) for name in ("adapter", "edits")}
    assert all(patch.id == read_expected("v1")[name]["id"] for name, patch in patches.items())
    assert {edit.kind for edit in patches["edits"].edits} == {"add_rows", "low_rank", "replace", "untie"}
    assert patches["adapter"].is_adapter


@pytest.mark.parametrize(("version", "name"), [("v1", "adapter"), ("v1", "edits"), ("v2", "experts")])
def test_the_same_edits_are_written_with_the_same_id(version, name):
    patch = load(FIXTURES / version / name)
    rewritten = assemble_patch(patch.label, patch.base, patch.edits, patch.results, patch.includes)
    assert rewritten.id == read_expected(version)[name]["id"]


@pytest.mark.parametrize(("version", "case", "names"), CASES)
def test_a_second_reader_written_from_the_specification_agrees(version, case, names):
    directory = FIXTURES / version
    expected = read_expected(version)
    stored_tensors = read_tensors(directory / "base" / "model.safetensors")
    base = {get_canonical_name(key): tensor for key, tensor in stored_tensors.items()}
    patches = []
    for name in names:
        manifest = json.loads((directory / name / "patch.json").read_bytes())
        weights = directory / name / manifest["weights"]["file"]
        assert compute_json_digest(manifest) == expected[name]["id"]
        assert compute_digest(weights.read_bytes()) == manifest["weights"]["digest"]
        assert compute_identity(base) == manifest["base"]["identity"]
        patches.append((manifest, read_tensors(weights)))
    patches.sort(key=lambda patch: compute_json_digest(patch[0]))

    result = apply_edits(base, [(edit, arrays) for manifest, arrays in patches for edit in manifest["edits"]])
    assert compute_identity(result) == expected[case]["identity"]
    if len(patches) == 1:
        expected_digests = patches[0][0]["result"]["tensors"]
        assert {name: compute_digest(encode_tensor(result[name])) for name in expected_digests} == expected_digests


# The second reader. It uses neither patchkit nor NumPy: a tensor is (dtype, shape, {position: value}).


def compute_digest(data):
    return f"blake3:{blake3(data).hexdigest()}"


def compute_json_digest(value):
    return compute_digest(json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode())


def get_canonical_name(key):
    return re.sub(r"^((model|transformer|gpt_neox|language_model)\.)+", "", key)


def compute_identity(tensors):
    buffer = r"(^|\.)((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq|position_ids)$"
    infos = {
        name: {"dtype": tensor[0], "shape": tensor[1], "digest": compute_digest(encode_tensor(tensor))}
        for name, tensor in tensors.items()
        if not re.search(buffer, name)
    }
    body = {name: info for name, info in infos.items() if name not in ("lm_head.weight", "embed_out.weight")}
    return compute_json_digest(
        {name: info for name, info in infos.items() if name in body or info not in body.values()}
    )


def read_tensors(path):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    tensors = {}
    for key, entry in header.items():
        dtype = entry["dtype"]
        chunk = data[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]]
        if dtype == "BF16":
            chunk = b"".join(b"\0\0" + chunk[offset : offset + 2] for offset in range(0, len(chunk), 2))
        values = (value for (value,) in struct.iter_unpack({"F16": "<e", "I64": "<q"}.get(dtype, "<f"), chunk))
        positions = itertools.product(*map(range, entry["shape"]))
        tensors[key] = (dtype, entry["shape"], dict(zip(positions, values, strict=True)))
    return tensors


def encode_tensor(tensor):
    dtype, _, values = tensor
    if dtype != "BF16":
        return b"".join(struct.pack("<e" if dtype == "F16" else "<f", value) for value in values.values())
    words = (int.from_bytes(struct.pack("<f", value), "little") for value in values.values())
    return b"".join(((word + 0x7FFF + (word >> 16 & 1)) >> 16).to_bytes(2, "little") for word in words)


def round_to_fp32(value):
    """Rounding one double-precision sum or product of fp32 values gives the fp32 result."""
    return struct.unpack("<f", struct.pack("<f", value))[0]


def apply_edits(base, edits):
    starts = base | {edit["tensor"]: base[edit["source"]] for edit, _ in edits if edit["kind"] == "untie"}
    result = {name: (dtype, shape, dict(values)) for name, (dtype, shape, values) in starts.items()}
    for edit, arrays in sorted(edits, key=lambda pair: pair[0]["kind"] != "replace"):
        weight = result[edit["tensor"]][2]
        prefix = (edit["expert"],) if "expert" in edit else ()
        if edit["kind"] == "low_rank":
            _, (rank, _), a = arrays[edit["a"]]
            b = arrays[edit["b"]][2]
            for position in weight:
                if position[:-2] != prefix:
                    continue
                i, j = position[:-3:-1] if edit["transposed"] else position[-2:]
                delta = round_to_fp32(b[i, 0] * a[0, j])
                for k in range(1, rank):
                    delta = round_to_fp32(delta + round_to_fp32(b[i, k] * a[k, j]))
                weight[position] = round_to_fp32(weight[position] + delta)
        elif edit["kind"] != "untie":
            for position, value in arrays[edit["values"]][2].items():
                if edit["indices"] is not None:
                    index = arrays[edit["indices"]][2][position[:1]]
                    rest = position[1:]
                    position = (*prefix, *rest[: edit["axis"]], index, *rest[edit["axis"] :])
                weight[position] = value if edit["kind"] == "replace" else round_to_fp32(weight[position] + value)
    return result
