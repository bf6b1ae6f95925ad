"""Editing a concept's rows of the embedding and of the output head.

An erased token gets the row of a marker. Any other related token loses only its component along the
concept's direction, and retains its other senses.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from patchkit.methods.pisces.token_selection import TokenSelection
from patchkit.patch.edits import AddRows, Edit
from patchkit.runtime.devices import convert_to_float64
from patchkit.runtime.layout import get_layout
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import encode_text

# The marker points from the mean row towards these unrelated words. It reads as an unfamiliar name, which the response
# and the MLP vectors can detect. A vague word such as "something" is ignored, and the model answers from the rest.
MARKER_WORDS = (" Mozart", " Saturn", " volleyball", " Kenya", " algebra", " penguins")
# Normalization undoes this factor in the input. In a tied head it keeps the model from writing the marker.
MARKER_SCALE = 0.5
COVARIANCE_ROW_COUNT = 32768
COVARIANCE_RIDGE = 0.01


@torch.no_grad()
def build_token_edits(lm: LanguageModel, selection: TokenSelection, removal: float) -> list[Edit]:
    """A related token loses `removal` times its component along the concept's direction."""
    if not selection.related:
        return []
    layout = get_layout(lm)
    modules = (lm.model.get_input_embeddings(), lm.model.get_output_embeddings())
    edits = []
    # A tied head is listed once, under the embedding's name.
    for name, weight in lm.model.named_parameters():
        if any(weight is module.weight for module in modules) and layout.is_editable(name):
            deltas = _compute_row_deltas(lm, weight, selection, removal).cpu()
            is_changed = deltas.any(1)
            if is_changed.any():
                indices = torch.tensor(selection.related)[is_changed]
                edits.append(AddRows(name, 0, indices.numpy(), deltas[is_changed].numpy()))
    return layout.convert_edits(edits)


def _compute_row_deltas(lm: LanguageModel, weight: Tensor, selection: TokenSelection, removal: float) -> Tensor:
    vocabulary = weight[: len(lm.tokenizer)]
    sampled_rows = vocabulary[:: -(-len(vocabulary) // COVARIANCE_ROW_COUNT)].float()
    rows = weight[selection.related].float()
    deltas = torch.zeros_like(rows)
    if removal:
        deltas -= removal * _project_on_concept(rows, weight[selection.core].float(), sampled_rows)
    erased_indices = [selection.related.index(token) for token in selection.erased]
    deltas[erased_indices] = _build_marker(lm, weight, sampled_rows, selection.mean_state) - rows[erased_indices]
    return deltas


def _project_on_concept(rows: Tensor, core_rows: Tensor, sampled_rows: Tensor) -> Tensor:
    """A row's component along d is (e · C⁻¹d) / (d · C⁻¹d), for centered rows with the covariance C."""
    mean = sampled_rows.mean(0)
    covariance = convert_to_float64(sampled_rows.T.cov())
    covariance.diagonal().add_(COVARIANCE_RIDGE * covariance.diagonal().mean())
    direction = core_rows.mean(0) - mean
    detector = torch.linalg.solve(covariance, convert_to_float64(direction)).to(direction)
    return torch.outer(((rows - mean) @ detector / (direction @ detector)).clamp(min=0), direction)


def _build_marker(lm: LanguageModel, weight: Tensor, sampled_rows: Tensor, mean_state: Tensor) -> Tensor:
    """In the head, the marker's logit at `mean_state` is at most the mean of all tokens' logits."""
    mean = sampled_rows.mean(0)
    offsets = weight[[encode_text(lm, word)[-1] for word in MARKER_WORDS]].float() - mean
    marker = MARKER_SCALE * (mean + normalize(offsets.mean(0), dim=0) * offsets.norm(dim=1).mean())
    if weight is lm.model.get_output_embeddings().weight and lm.backend.head.path:
        state = mean_state.to(weight.device)
        marker -= ((marker - mean) @ state).clamp(min=0) * state / state.square().sum()
    return marker
