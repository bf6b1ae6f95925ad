"""Loading a layer's sparse autoencoder from sae-lens, and checking it against the model and the recipe's digests."""

from pathlib import Path
from typing import Any

from patchkit.checkpoint.resolve import translate_download_errors
from patchkit.errors import InvalidInput, require_extra
from patchkit.methods.pisces.spec import SaeSettings
from patchkit.patch.tensorfile import get_array_bytes
from patchkit.runtime.loading import LanguageModel
from patchkit.storage.digests import digest_chunks


def load_autoencoder(lm: LanguageModel, settings: SaeSettings, layer: int) -> tuple[Any, str]:
    """Return the frozen SAE of `layer` on the model's device, and its digest."""
    with require_extra("sae"):
        from sae_lens import SAE

    id_template = settings.ids.get(str(layer), settings.id)
    if id_template is None or (settings.release is None) == (settings.folder is None):
        raise InvalidInput(f"settings.sae must give either a release or a folder, and an id for layer {layer}.")
    sae_id = id_template.replace("{layer}", str(layer))
    try:
        if settings.folder is not None:
            sae = SAE.load_from_disk(Path(settings.folder, sae_id), device=str(lm.device), dtype="float32")
        else:
            with translate_download_errors(str(settings.release)):
                sae = SAE.from_pretrained(settings.release, sae_id, device=str(lm.device))
    except (ValueError, KeyError, FileNotFoundError) as error:
        raise InvalidInput(f"Cannot load the SAE for layer {layer}: {str(error).splitlines()[0]}") from None

    hook_name = sae.cfg.metadata.hook_name
    expected_hook_name = f"blocks.{layer}.hook_mlp_out"
    if hook_name != expected_hook_name:
        raise InvalidInput(
            f"The SAE for layer {layer} was trained on {hook_name or 'an unnamed hook'}; expected {expected_hook_name}."
        )
    if sae.cfg.d_in != lm.config.hidden_size:
        raise InvalidInput(
            f"The SAE for layer {layer} has input width {sae.cfg.d_in}; the model has hidden_size="
            f"{lm.config.hidden_size}."
        )
    digest = digest_chunks(get_array_bytes(tensor.cpu().numpy()) for _, tensor in sorted(sae.state_dict().items()))
    if settings.digests.get(str(layer), digest) != digest:
        raise InvalidInput(f"The SAE for layer {layer} is not the one that the recipe pins: its digest is {digest}.")
    return sae.requires_grad_(False), digest
