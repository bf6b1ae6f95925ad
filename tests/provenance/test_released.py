from pathlib import Path

import pytest

import patchkit

COMPUTED = Path(__file__).parents[1] / "fixtures" / "v1" / "computed"


@pytest.mark.parametrize("method", ["pisces", "scalpel", "fpga"])
def test_a_patch_stored_by_the_first_release_is_intact(method):
    report = patchkit.audit(COMPUTED / method, skip_base=True)
    assert report.intact, str(report)
    assert [erasure.label for erasure in report.erasures] == [patchkit.load(COMPUTED / method).label]
