import pytest
from huggingface_hub import ModelCard
from provenance.evidence import create_evaluated_patch
from support.checkpoints import write_llama

from patchkit.api.audit import audit
from patchkit.checkpoint.resolve import resolve_model
from patchkit.errors import Refused
from patchkit.publishing.publish import publish


@pytest.fixture
def create_licensed_patch(hub, tmp_path):
    def create_patch(metadata: str, files: dict[str, bytes]):
        hub.push("lab/licensed", write_llama(tmp_path / "licensed"))
        hub.push("lab/licensed", {"README.md": f"---\n{metadata}\n---\n".encode()} | files)
        return create_evaluated_patch(tmp_path / "patch", resolve_model("lab/licensed").directory)

    return create_patch


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize(
    ("metadata", "version"), [("license: llama3.2", "3.2"), ("license: other\nlicense_name: llama4", "4")]
)
def test_llama_needs_its_name_license_notice_and_credit(hub, create_licensed_patch, metadata, version, merged):
    patch = create_licensed_patch(metadata, {"LICENSE.txt": b"The agreement.", "USE_POLICY.md": b"The policy."})
    with pytest.raises(Refused, match="me/Llama-erased"):
        publish(patch, "me/erased", merged=merged)
    publish(patch, "me/Llama-erased", merged=merged, public=True)
    files = hub.get_files("me/Llama-erased")
    assert (files["LICENSE.txt"], files["USE_POLICY.md"]) == (b"The agreement.", b"The policy.")
    assert files["Notice"].decode().startswith(f"Llama {version} is licensed under the Llama {version} Community")
    assert b"Built with Llama" in files["README.md"]
    assert metadata.encode() in files["README.md"]
    assert audit("me/Llama-erased").ok


def test_gemma_needs_its_terms_before_it_is_public(hub, create_licensed_patch, tmp_path):
    patch = create_licensed_patch("license: gemma", {"NOTICE": b"An earlier notice."})
    with pytest.raises(Refused, match="--license-file"):
        publish(patch, "me/erased", public=True)
    (tmp_path / "terms").write_text("The terms.")
    publish(patch, "me/erased", public=True, license_file=tmp_path / "terms")
    files = hub.get_files("me/erased")
    assert files["LICENSE"] == b"The terms."
    for part in (b"An earlier notice.", b"ai.google.dev/gemma/terms", b"Prohibited Use", b"edits.safetensors"):
        assert part in files["NOTICE"]
    assert not publish("me/erased", "me/erased", public=True).changed


def test_a_merged_model_carries_any_license_file(hub, create_licensed_patch):
    publish(create_licensed_patch("license: mit", {"LICENSE": b"MIT."}), "me/erased", merged=True)
    files = hub.get_files("me/erased")
    assert files["LICENSE"] == b"MIT."
    assert ModelCard(files["README.md"].decode()).data.license == "mit"


def test_metadata_that_the_hub_rejects_is_one_line(create_licensed_patch):
    with pytest.raises(Refused, match=r"^The Hub rejects the card\. .*known identifiers$"):
        publish(create_licensed_patch("license: My Own Licence", {}), "me/erased")
