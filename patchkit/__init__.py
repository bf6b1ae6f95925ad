"""Remove knowledge from language models and ship the removal as a small, verifiable patch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.5.0.dev4"

# Names resolve on first use, so that importing patchkit loads neither NumPy nor torch.
_MODULE_BY_NAME = {
    "Checks": "api.options",
    "Outcome": "api.outcome",
    "Patch": "patch.manifest",
    "PatchkitError": "errors",
    "ScanResult": "api.scan",
    "applied": "runtime.patching",
    "apply": "checkpoint.apply",
    "audit": "api.audit",
    "compute": "api.compute",
    "erase_capability": "api.erase",
    "erase_concept": "api.erase",
    "erase_records": "api.erase",
    "erase_text": "api.erase",
    "evaluate": "api.evaluate",
    "export": "api.export",
    "features": "api.features",
    "import_patch": "api.importing",
    "inspect": "api.inspection",
    "keygen": "provenance.signing",
    "load": "checkpoint.resolve",
    "load_model": "runtime.patching",
    "publish": "publishing.publish",
    "rebase": "api.rebase",
    "revert": "checkpoint.apply",
    "scan": "api.scan",
}
__all__ = list(_MODULE_BY_NAME)

if TYPE_CHECKING:
    from patchkit.api.audit import audit as audit
    from patchkit.api.compute import compute as compute
    from patchkit.api.erase import erase_capability as erase_capability
    from patchkit.api.erase import erase_concept as erase_concept
    from patchkit.api.erase import erase_records as erase_records
    from patchkit.api.erase import erase_text as erase_text
    from patchkit.api.evaluate import evaluate as evaluate
    from patchkit.api.export import export as export
    from patchkit.api.features import features as features
    from patchkit.api.importing import import_patch as import_patch
    from patchkit.api.inspection import inspect as inspect
    from patchkit.api.options import Checks as Checks
    from patchkit.api.outcome import Outcome as Outcome
    from patchkit.api.rebase import rebase as rebase
    from patchkit.api.scan import ScanResult as ScanResult
    from patchkit.api.scan import scan as scan
    from patchkit.checkpoint.apply import apply as apply
    from patchkit.checkpoint.apply import revert as revert
    from patchkit.checkpoint.resolve import load as load
    from patchkit.errors import PatchkitError as PatchkitError
    from patchkit.patch.manifest import Patch as Patch
    from patchkit.provenance.signing import keygen as keygen
    from patchkit.publishing.publish import publish as publish
    from patchkit.runtime.patching import applied as applied
    from patchkit.runtime.patching import load_model as load_model


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'patchkit' has no attribute {name!r}")
    return getattr(import_module(f"patchkit.{_MODULE_BY_NAME[name]}"), name)
