"""A merged model has every file that transformers loads, and no local path or unpatched weights."""

import json

import pytest
from provenance.evidence import create_evaluated_patch, format_failures, rewrite_json
from support.checkpoints import write_llama
from support.weight_copies import WEIGHT_COPIES, write_files, write_weight_copies

from patchkit.api.audit import audit
from patchkit.errors import InvalidInput, Refused
from patchkit.publishing.publish import publish

REPOSITORY = "me/merged"


@pytest.fixture
def base(tmp_path):
    return write_llama(tmp_path / "base")


@pytest.fixture
def publish_merged(hub, tmp_path, base):
    def publish_and_audit(**options):
        publish(create_evaluated_patch(tmp_path / "patch", base), REPOSITORY, merged=True, base=base, **options)
        assert format_failures(audit(REPOSITORY)) == ""
        assert format_failures(audit(REPOSITORY, base=base)) == ""
        return hub.get_files(REPOSITORY)

    return publish_and_audit


def test_every_file_that_transformers_loads_is_sent(publish_merged, base):
    names = [
        "additional_chat_templates/tool_use.jinja",
        "audio_tokenizer_config.json",
        "qformer_tokenizer/vocab.txt",
        "spiece.model",
        "tekken.json",
        "tokenizer.4.0.0.json",
        "video_preprocessor_config.json",
    ]
    write_files(base, dict.fromkeys([*names, "trainer_state.json", "checkpoint-5/tokenizer.json"], b"{}"))
    files = publish_merged()
    assert files.keys() >= set(names)
    assert not files.keys() & {"trainer_state.json", "checkpoint-5/tokenizer.json"}


def test_only_the_code_that_the_config_names_is_sent(publish_merged, base):
    rewrite_json(base / "config.json", lambda config: config.update(auto_map={"AutoModel": "modeling_tiny.TinyModel"}))
    write_files(base, {"modeling_tiny.py": b"from .layers import Block\n", "layers.py": b"", "train.py": b""})
    assert {name for name in publish_merged() if name.endswith(".py")} == {"modeling_tiny.py", "layers.py"}


def test_no_copy_of_the_weights_is_sent(publish_merged, base):
    write_weight_copies(base, base)
    (base / "tokenizer.model").unlink()  # The manifest would list it, so the audit would report it as missing.
    assert not publish_merged().keys() & WEIGHT_COPIES.keys()


def test_weights_are_not_sent_as_the_license_of_a_patch(hub, base, patch):
    write_weight_copies(base, base)
    publish(patch, REPOSITORY, base=base)
    assert not hub.get_files(REPOSITORY).keys() & WEIGHT_COPIES.keys()
    with pytest.raises(InvalidInput, match="may hold weights"):
        publish(patch, REPOSITORY, license_file=base / "model.safetensors")


@pytest.mark.parametrize("path", ["/home/alice/run", "../alice/run", "outputs/alice", "alice", r"C:\alice\run"])
def test_settings_that_record_the_origin_are_removed(publish_merged, base, path):
    rewrite_json(
        base / "config.json", lambda config: config.update(_name_or_path=path, text_config={"_name_or_path": path})
    )
    tokenizer_config = {"name_or_path": path, "tokenizer_file": f"{path}/tokenizer.json", "model_max_length": 8}
    write_files(
        base,
        {
            "tokenizer_config.json": json.dumps(tokenizer_config).encode(),
            "generation_config.json": json.dumps({"_name_or_path": path}).encode(),
        },
    )
    files = publish_merged()
    assert [name for name, content in files.items() if b"alice" in content] == []
    assert json.loads(files["tokenizer_config.json"]) == {"model_max_length": 8}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("config.json", {"vision_tower": "/home/alice/clip"}),
        ("config.json", {"vision_config": {"source": ["../alice/clip"]}}),
        ("config.json", {"vision_tower": "models/alice/clip"}),
        ("generation_config.json", {"output_dir": "outputs/alice"}),
        ("processor_config.json", {"audio_tokenizer": {"audio_tokenizer_name_or_path": "~/codec"}}),
    ],
)
def test_a_path_in_any_other_setting_is_refused(hub, publish_merged, base, name, settings):
    if not (base / name).exists():
        (base / name).write_text("{}")
    rewrite_json(base / name, lambda config: config.update(settings))
    with pytest.raises(Refused, match=f"{name} holds a local path"):
        publish_merged()
    assert hub.repos == {}


def test_hub_ids_urls_and_tokens_are_not_paths(publish_merged, base):
    settings = {
        "audio_tokenizer_name_or_path": "lab/codec",
        "homepage": "https://example.com/a/b",
        "vocab_file": "vocab.json",
        "eos_token": "</s>",
        "added_tokens_decoder": {"5": {"content": "/a/b/"}},
    }
    content = json.dumps(settings).encode()
    write_files(base, {"tokenizer_config.json": content})
    assert publish_merged()["tokenizer_config.json"] == content
