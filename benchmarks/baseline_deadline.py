"""Giving a baseline of `benchmarks/baselines` the same time as patchkit."""

import time
from dataclasses import replace
from unittest.mock import patch

from patchkit_baselines.objective import BaselineObjective


def limit_baseline_time(seconds):
    """Return a context in which training ends at the first validation that is `seconds` or more from now."""
    deadline = time.monotonic() + seconds
    validate = BaselineObjective.validate

    def validate_until_deadline(objective, step):
        result = validate(objective, step)
        return result and replace(result, is_final=result.is_final or time.monotonic() > deadline)

    return patch.object(BaselineObjective, "validate", validate_until_deadline)
