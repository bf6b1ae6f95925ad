"""A concept's candidate SAE features, for a person to review."""

from pathlib import Path
from typing import Any

from patchkit.checkpoint.resolve import resolve_model
from patchkit.errors import InvalidInput, require_extra
from patchkit.methods.pisces.spec import PiscesSettings
from patchkit.recipe.recipe import read_recipe


def features(
    recipe: str | Path, *, model: str | Path | None = None, device: str | None = None, dtype: str | None = None
) -> list[dict[str, Any]]:
    """List each candidate with its tokens and its effect when edited alone, in nats a token on validation data.

    `target` is the rise in loss on the concept's words, and `harm` that on general text.
    """
    request = read_recipe(Path(recipe))
    if not isinstance(request.settings, PiscesSettings) or request.settings.disentangler != "sae":
        raise InvalidInput(
            'Only an SAE has features to review. Give a pisces recipe whose settings.disentangler is "sae".'
        )
    model = request.require_model(model)

    with require_extra("compute"):
        from patchkit.api.generation import complete_recipe
        from patchkit.api.preparation import split_general
        from patchkit.methods.pisces.sae import FeatureEditor
        from patchkit.runtime.loading import load_language_model
        from patchkit.targets.concept import ConceptTarget

    lm = load_language_model(resolve_model(model), device=device, dtype=dtype)
    general, _ = split_general(lm, request.data.get("general"), request.seed)
    concept, validation = ConceptTarget(lm, complete_recipe(lm, request, None, None), general).get_training_data()
    editor = FeatureEditor(lm, concept, request.settings.sae)
    return [
        {
            "layer": feature.layer,
            "id": feature.id,
            "promotes": feature.sign > 0,
            "tokens": feature.tokens,
            "target": target,
            "harm": harm,
        }
        for feature, target, harm in zip(
            editor.candidates, editor.measure_loss_increases(validation.target), editor.measure_harms(), strict=True
        )
    ]
