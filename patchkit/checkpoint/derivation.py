"""Deciding whether a model is a fine-tuned or recast copy of a patch's base, which is when the patch's edits fit it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median
from typing import Literal

import numpy as np

from patchkit.checkpoint.fingerprint import estimate_correlations, is_weight_matrix, map_matrix
from patchkit.checkpoint.names import find_multi_token_prediction_tensors
from patchkit.checkpoint.reader import Checkpoint, Location
from patchkit.checkpoint.verify import describe_tensor_differences
from patchkit.errors import BaseMismatch, InvalidInput, format_truncated_list
from patchkit.patch.edits import FLOATS, get_untied_sources
from patchkit.patch.identity import HEADS, TensorInfo, get_canonical_name
from patchkit.patch.manifest import Patch
from patchkit.patch.tensorfile import get_array_bytes, get_numpy_dtype
from patchkit.storage.digests import digest_chunks

# docs/applying.md lists the correlations of fine-tuned and of independent models, which lie far on either side.
MIN_CORRELATION = 0.5
SAMPLED_ROW_COUNT = 64
# Fine-tuning only the language model of a multimodal checkpoint saves it without these.
_DROPPABLE_TENSOR = re.compile(r"^(?:visual|vision_tower|audio_tower|multi_modal_projector|embed_vision|embed_audio)\.")


@dataclass(frozen=True)
class Derivation:
    """The evidence that a model derives from a base. `correlation` is the median over the compared matrices."""

    method: Literal["digests", "weights", "fingerprint"]
    description: str
    correlation: float | None = None


def check_derivation(
    patch: Patch,
    model: Checkpoint,
    fingerprint: Mapping[str, str] | None,
    open_base: Callable[[], Checkpoint],
) -> Derivation:
    """Return the evidence that `model` derives from the patch's base, or raise `BaseMismatch` with that against it.

    `open_base` is called only if the digests and `fingerprint` do not decide. It raises if the base is unavailable.
    """
    locations = match_tensors(patch, model)
    base_tensors = patch.base.tensors
    if all(has_base_values(location, base_tensors[name], model) for name, location in locations.items()):
        return Derivation("digests", "in the base's dtypes, its tensors have exactly the base's digests")
    edited_names = {get_untied_sources(patch.edits).get(name, name) for name in patch.results}
    correlations = estimate_correlations(fingerprint or {}, base_tensors, locations)
    if correlations:
        return _judge_correlations(correlations, edited_names, model, "fingerprint")
    matrix_names = [name for name in locations if is_weight_matrix(base_tensors[name])]
    try:
        base = open_base()
    except InvalidInput as error:
        return _judge_digests(patch, model, {name: locations[name] for name in matrix_names}, error)
    correlations = {name: compute_correlation(base.tensors[name], locations[name]) for name in matrix_names}
    return _judge_correlations(correlations, edited_names, model, "weights")


def match_tensors(patch: Patch, model: Checkpoint) -> dict[str, Location]:
    """Return where `model` stores each parameter of the base. Raise if the two differ in more than values and dtypes.

    The head may be tied in only one of them. Unedited tensors may have been dropped by transformers, or have gained
    vocabulary rows.
    """
    base_tensors = patch.base.tensors
    locations = {name: model.tensors[name] for name in model.base.tensors}
    tied_pair = model.find_tied_pair()
    if tied_pair and tied_pair[0] in base_tensors:
        locations[tied_pair[0]] = locations[tied_pair[1]]
    droppable_names = find_multi_token_prediction_tensors(base_tensors.keys())
    droppable_names.update(filter(_DROPPABLE_TENSOR.search, base_tensors))
    dropped_names = droppable_names - patch.results.keys()
    vocabulary_size = model.text_config.get("vocab_size")

    def has_other_shape(name: str) -> bool:
        shape = locations[name].shape
        base_shape = base_tensors[name].shape
        has_more_tokens = shape[:1] == (vocabulary_size,) and shape[1:] == base_shape[1:] and shape > base_shape
        is_edited = name in patch.results or name in get_untied_sources(patch.edits).values()
        return shape != base_shape and (is_edited or not has_more_tokens)

    shared_names = [name for name in base_tensors if name in locations]
    differences = describe_tensor_differences(
        {
            "it lacks": base_tensors.keys() - locations.keys() - dropped_names,
            "it also has": locations.keys() - base_tensors.keys() - {*HEADS},
            "it has other shapes for": filter(has_other_shape, shared_names),
        }
    )
    if differences:
        raise BaseMismatch(f"{model.directory} is not derived from the patch's base: {differences}.")
    return {name: locations[name] for name in shared_names}


def has_base_values(location: Location, base_info: TensorInfo, model: Checkpoint) -> bool:
    """Return whether a tensor of `model`, cast to the base's dtype, has the base's digest."""
    if location.shape != base_info.shape:
        return False
    if location.dtype == base_info.dtype:
        return model.infos[get_canonical_name(location.key)].digest == base_info.digest
    if not {location.dtype, base_info.dtype} <= {*FLOATS}:
        return False
    blocks = (np.frombuffer(data, get_numpy_dtype(location.dtype)) for _, data in location.iterate_blocks())
    with np.errstate(over="ignore"):
        cast_blocks = (block.astype(np.float32).astype(get_numpy_dtype(base_info.dtype)) for block in blocks)
        return digest_chunks(map(get_array_bytes, cast_blocks)) == base_info.digest


def compute_correlation(base_location: Location, location: Location) -> float:
    """Return the correlation of two matrices over evenly spaced rows.

    Row and column means are removed first, because unrelated models can have a similar mean, as embeddings do.
    """
    base_matrix = map_matrix(base_location)
    rows = np.unique(np.linspace(0, len(base_matrix) - 1, SAMPLED_ROW_COUNT).astype(np.int64))
    samples = []
    for matrix in (base_matrix, map_matrix(location)):
        sample = np.array(matrix[rows], np.float64)
        sample -= sample.mean(axis=0)
        sample -= sample.mean(axis=1, keepdims=True)
        samples.append(sample.ravel())
    if np.array_equal(samples[0], samples[1]):
        return 1.0
    scale = np.linalg.norm(samples[0]) * np.linalg.norm(samples[1])
    return float(samples[0] @ samples[1] / scale) if np.isfinite(scale) and scale else 0.0


def _judge_correlations(
    correlations: Mapping[str, float],
    edited_names: set[str],
    model: Checkpoint,
    method: Literal["weights", "fingerprint"],
) -> Derivation:
    if not correlations:
        raise BaseMismatch(f"{model.directory} has no weight matrix to compare with the patch's base.")
    reference = "the base's" if method == "weights" else "the base's fingerprint"
    correlation = median(correlations.values())
    finding = (
        f"{len(correlations)} of its weight matrices have a median correlation of {correlation:.3f} with {reference}"
    )
    if correlation < MIN_CORRELATION:
        raise BaseMismatch(
            f"{model.directory} is not derived from the patch's base: {finding}. A fine-tuned copy has at least "
            f"{MIN_CORRELATION}, and an independently trained model about 0. Compute a patch on this model."
        )
    unrelated = [
        f"{name} ({value:.2f})"
        for name, value in sorted(correlations.items())
        if name in edited_names and value < MIN_CORRELATION
    ]
    if unrelated:
        raise BaseMismatch(
            f"In {model.directory}, tensors that the patch edits are not derived from the patch's base. Their "
            f"correlation with {reference} is below {MIN_CORRELATION}: {format_truncated_list(unrelated)}. Compute a "
            "patch on this model."
        )
    return Derivation(method, finding, correlation)


def _judge_digests(
    patch: Patch, model: Checkpoint, matrices: Mapping[str, Location], base_error: InvalidInput
) -> Derivation:
    """Equal digests show a common origin, as after merging an adapter. Different ones show nothing."""
    equal_count = sum(has_base_values(matrices[name], patch.base.tensors[name], model) for name in matrices)
    finding = f"{equal_count} of its {len(matrices)} weight matrices have exactly the base's digests"
    if 2 * equal_count <= len(matrices):
        raise InvalidInput(
            f"Cannot tell whether {model.directory} is derived from the patch's base: {finding}, the patch has no "
            f"fingerprint, and the base is not available to compare with. {base_error}"
        )
    return Derivation("digests", f"{finding}; the others were not compared, for lack of the base")
