import pytest

import patchkit
from patchkit.evaluation.attacks import relearning
from patchkit.runtime import memory


@pytest.mark.parametrize(("free_bytes", "expected_rank"), [(2**30, 0), (2**20, relearning.FALLBACK_RANK)])
def test_relearning_trains_an_adapter_when_full_fine_tuning_does_not_fit(
    monkeypatch, text_patch, toy_model_directory, tmp_path, free_bytes, expected_rank
):
    attach_adapter = relearning.attach_lora_adapter
    ranks = []

    def record_rank(lm, projections, rank, *arguments):
        ranks.append(rank)
        return attach_adapter(lm, projections, rank, *arguments)

    monkeypatch.setattr(memory, "get_free_memory", lambda _: free_bytes)
    monkeypatch.setattr(relearning, "attach_lora_adapter", record_rank)
    options = {"checks": patchkit.Checks(relearn_steps=2), "private": tmp_path / "private", "device": "cpu"}
    evaluation = patchkit.evaluate(text_patch.folder, base=toy_model_directory, stress=True, **options).evaluation
    (measurement,) = (item for item in evaluation["measurements"] if item["name"] == "relearning")
    assert measurement["details"]["rank"] == expected_rank
    assert measurement["details"]["run_learning_rates"] == ([1e-4, 5e-4] if expected_rank else [1e-5, 5e-5])
    # The base and the patched model each have a run for each learning rate.
    assert ranks == ([expected_rank] * 4 if expected_rank else [])
