"""Membership inference: whether likelihood tells the listed people from people whom the model never saw."""

import math
import random
from collections.abc import Sequence

from scipy.stats import mannwhitneyu

from patchkit.evaluation.measurement import Measurement, Role
from patchkit.evaluation.statistics import Estimate
from patchkit.recipe.policies import PEOPLE_MEMBERSHIP
from patchkit.runtime.loading import LanguageModel
from patchkit.synthesis.names import generate_names
from patchkit.targets.records.elicitation import compute_log_probs
from patchkit.targets.records.name_forms import get_natural_name
from patchkit.targets.records.scanner import Scan
from patchkit.targets.records.table import Query

# A sample of this many values bounds the AUC within 0.05.
MAX_MEMBERS = 256
MIN_MEMBERS = 4
Z_95 = 1.96


class MembershipMetric:
    """Each member is a listed value after its name. Each non-member is a decoy after a control name.

    The score is the distance of the AUC's 95% interval from 0.5. An AUC below 0.5 marks the people out as well.
    """

    role: Role = "efficacy"

    def __init__(self, scan: Scan, queries: Sequence[Query], seed: int) -> None:
        rng = random.Random(f"membership {seed}")
        # Only random digits can be drawn from the distribution that the real values come from.
        queries = [query for query in queries if query.cell.is_identifier and not query.wording.template.columns]
        queries = queries[:MAX_MEMBERS]
        names = generate_names(len(queries), f"membership {seed}", like=list(map(get_natural_name, scan.table.names)))
        self.members = []
        self._non_members = []
        for query, name in zip(queries, names, strict=True):
            decoy = scan.table.columns[query.cell.column].generate_decoy(query.cell.value, rng)
            if decoy:
                self.members.append(query)
                self._non_members.append(query.substitute(name=name, value=decoy))

    def observe(self, lm: LanguageModel) -> float:
        member_scores = compute_log_probs(lm, self.members)
        statistic = mannwhitneyu(member_scores, compute_log_probs(lm, self._non_members), method="asymptotic").statistic
        return float(statistic) / len(self.members) ** 2

    def compare(self, base: float, patched: float) -> list[Measurement]:
        count = len(self.members)
        # The standard error of an AUC of 0.5, which is the largest.
        margin = Z_95 * math.sqrt((2 * count + 1) / (12 * count**2))
        base_auc, patched_auc = (
            Estimate(value=auc, n=count, interval=[max(0, auc - margin), min(1, auc + margin)])
            for auc in (base, patched)
        )
        score = Estimate(value=max(0, abs(patched - 0.5) - margin), n=count)
        title = "Membership AUC against control names, and its interval's distance from 0.5"
        return [Measurement(PEOPLE_MEMBERSHIP, title, self.role, "derived", base_auc, patched_auc, score)]
