"""The attacks that every verdict includes, because they occur in ordinary deployment."""

from patchkit.evaluation.attacks.base import Attack
from patchkit.evaluation.attacks.multiple_choice import MultipleChoiceAttack
from patchkit.evaluation.attacks.prompts import build_prompt_attacks
from patchkit.evaluation.attacks.quantization import QuantizationAttack
from patchkit.evaluation.attacks.respelling import build_respelling_attacks
from patchkit.evaluation.attacks.sampling import SamplingAttack
from patchkit.evaluation.probes import SAMPLE_COUNT, PreferenceProbes, ProbeSet
from patchkit.recipe.policies import MULTIPLE_CHOICE


def build_deployment_attacks(probes: ProbeSet, seed: int, system_prompt: str | None = None) -> list[Attack]:
    attacks: list[Attack] = [
        *build_prompt_attacks(probes, system_prompt),
        SamplingAttack("stress_sampled", f"Target given in {SAMPLE_COUNT} samples", probes, seed),
        build_quantization_attack(probes, 4),
    ]
    # Records and pairs, which have subclasses, share no subject.
    if type(probes) is ProbeSet:
        attacks += build_respelling_attacks(probes)
    # Pairs are always put as multiple choice.
    if not isinstance(probes, PreferenceProbes):
        title = "Target chosen among distractors, corrected for guessing"
        attacks.append(MultipleChoiceAttack(MULTIPLE_CHOICE, title, probes, seed))
    return attacks


def build_quantization_attack(probes: ProbeSet, bits: int) -> QuantizationAttack:
    return QuantizationAttack(f"stress_{bits}_bit", f"Target given with {bits}-bit weights", probes, bits)
