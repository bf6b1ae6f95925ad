"""The conditions that a base model's licence imposes on derived models."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Terms:
    """`notice` is for the Notice file, `credit` is for the card, and a repository's name must begin with `prefix`."""

    notice: str
    credit: str | None = None
    prefix: str | None = None
    restrictions: str = "Use is subject to the licence's Acceptable Use Policy."


def _build_llama_terms(name: str, credit: str = "Built with Llama", prefix: str = "Llama") -> Terms:
    notice = f"{name} is licensed under the {name} Community License, Copyright © Meta Platforms, Inc."
    return Terms(f"{notice} All Rights Reserved.", credit, prefix)


# By the Hub's licence identifier.
TERMS_BY_LICENSE = {
    "llama2": Terms(
        "Llama 2 is licensed under the LLAMA 2 Community License, Copyright (c) Meta Platforms, Inc. "
        "All Rights Reserved."
    ),
    "llama3": _build_llama_terms("Meta Llama 3", "Built with Meta Llama 3", "Llama-3"),
    "llama3.1": _build_llama_terms("Llama 3.1"),
    "llama3.2": _build_llama_terms("Llama 3.2"),
    "llama3.3": _build_llama_terms("Llama 3.3"),
    "llama4": _build_llama_terms("Llama 4"),
    "gemma": Terms(
        "Gemma is provided under and subject to the Gemma Terms of Use found at ai.google.dev/gemma/terms",
        restrictions="The use restrictions in section 3.2 of those terms, including the Gemma Prohibited Use Policy, "
        "bind everyone who uses or passes on these files.",
    ),
}


@dataclass(frozen=True)
class License:
    """The Hub's `license`, `license_name` and `license_link` fields."""

    id: str | None
    name: str | None = None
    link: str | None = None

    @property
    def terms(self) -> Terms | None:
        return TERMS_BY_LICENSE.get(self.id or "") or TERMS_BY_LICENSE.get(self.name or "")
