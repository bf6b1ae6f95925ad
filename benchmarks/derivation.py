"""Print the weight correlations from which `rebase` decides whether MODEL derives from BASE.

python benchmarks/derivation.py BASE MODEL [MODEL ...]
"""

import argparse
from statistics import median

from patchkit.checkpoint.derivation import compute_correlation
from patchkit.checkpoint.fingerprint import compute_fingerprint, estimate_correlations, is_weight_matrix
from patchkit.checkpoint.resolve import resolve_model


def format_range(values: list[float]) -> str:
    return f"median {median(values):.3f} ({min(values):.3f} to {max(values):.3f}, {len(values)} matrices)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("base")
    parser.add_argument("models", nargs="+")
    options = parser.parse_args()
    base = resolve_model(options.base)
    names = [name for name, info in base.base.tensors.items() if is_weight_matrix(info)]
    fingerprint = compute_fingerprint(base, [name for name in names if ".mlp." in name])
    for reference in options.models:
        model = resolve_model(reference)
        correlations = [compute_correlation(base.tensors[name], model.tensors[name]) for name in names]
        estimates = list(estimate_correlations(fingerprint, base.base.tensors, model.tensors).values())
        print(f"{reference}\n  weights: {format_range(correlations)}\n  fingerprint: {format_range(estimates)}")


if __name__ == "__main__":
    main()
