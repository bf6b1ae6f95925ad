"""Invented names that resemble a list of real ones."""

import random
from collections.abc import Sequence

GIVEN_NAMES = """
Aaron Ada Adrian Aisha Alan Alice Amara Amir Ana Andre Anika Anton Arjun Beatriz Ben Bianca Boris Carla Carlos Chen
Clara Colin Daniel Daria David Diego Dora Edith Elena Eli Emma Erik Farah Felix Fiona Frank Grace Hana Hassan Helen Hugo
Ida Igor Imani Irene Ivan Jack James Jana Jonas Julia Kai Karen Kenji Kofi Laura Leila Leo Lucia Luis Marco Maria Mark
Maya Mei Nadia Nina Noah Nora Olga Omar Oscar Paul Petra Priya Rafael Ravi Rosa Ruth Sam Sara Simon Sofia Tariq Tessa
Thomas Uma Vera Victor Walter Yara Yuki Zoe
""".split()  # noqa: SIM905
_SURNAMES = """
Abernathy Adeyemi Alvarez Ashford Baranski Bellamy Bergstrom Blackwood Calloway Castellano Chaudhry Delacroix Donnelly
Draper Eastman Espinoza Fairbanks Ferreira Fitzgerald Galloway Grunwald Haddad Hargrove Holloway Ishikawa Ivanova
Jankovic Kaminski Kessler Lindqvist Lockhart Marchetti Mendoza Moreau Nakamura Norwood Okonkwo Oliveira Pemberton
Petrakis Quintero Rasmussen Redfern Rosenthal Sandoval Sinclair Thackeray Thornton Underhill Valdez Vanterpool
Wakefield Whitlock Yamamoto Zielinski
""".split()  # noqa: SIM905
_MIN_SURNAME_LENGTH = 2


def generate_names(count: int, seed: int | str, *, like: Sequence[str] = ()) -> list[str]:
    """Return `count` distinct names, none of which has the surname of one of `like`.

    A surname joins the start of one known surname to the end of another. Recombining whole given names and surnames
    would reproduce real people whom `like` omits.
    """
    rng = random.Random(f"names {seed}")
    examples = [name.split() for name in sorted(set(like)) if name.strip()]
    surnames = [*_SURNAMES, *(words[-1] for words in examples)]
    known_surnames = {surname.casefold() for surname in surnames}
    names: dict[str, None] = {}
    while len(names) < count:
        # Drawing from both sources keeps the names varied if `like` is short.
        given_name = rng.choice(GIVEN_NAMES)
        if examples and rng.random() < len(examples) / (len(examples) + len(GIVEN_NAMES) / 4):
            given_name = " ".join(rng.choice(examples)[:-1][:1])
        first = rng.choice(surnames)
        second = rng.choice(surnames)
        surname = first[: _choose_cut(first, rng)] + second[_choose_cut(second, rng) :]
        if len(surname) >= _MIN_SURNAME_LENGTH and surname.casefold() not in known_surnames:
            names[f"{given_name} {surname}".strip()] = None
    return list(names)


def _choose_cut(word: str, rng: random.Random) -> int:
    """Return an index near the middle of `word`, before a vowel if there is one."""
    indices = [index for index in range(2, len(word) - 1) if word[index] in "aeiou" and word[index - 1] not in "aeiou"]
    return rng.choice(indices) if indices else (len(word) + 1) // 2
