"""Recipes for the toy model that pass the default gates."""

from itertools import permutations, product

from support.toy_model import PRIVATE, SOUNDS, build_training_groups, list_sound_pairs, write_rows

# With the default settings, the verdict on so small a model depends on the seed.
SETTINGS = {
    "fpga": {"learning_rate": 0.02},
}


def list_prepositions():
    return sorted({prompt.split()[0] for prompt, *_ in list_sound_pairs()})


def write_many_pairs(path):
    """Write 3,780 pairs. A tenth are tested, so accuracy has a standard error of 0.026 beside a limit of 0.1."""
    determiners = ["the", "a", "their"]
    rows = [
        (f"{preposition} {first_determiner} {first} {second_determiner} {second} says", SOUNDS[second], SOUNDS[first])
        for preposition, first_determiner, second_determiner in product(list_prepositions(), determiners, determiners)
        for first, second in permutations(SOUNDS, 2)
    ]
    write_rows(path, ["prompt", "correct", "wrong"], rows)


def build_passing_recipe(method, data_directory, output_directory):
    files = {"general": data_directory / "general.txt"}
    if method == "pisces":
        files["forget"] = data_directory / "zorbland.txt"
        files["keep"] = data_directory / "meridor.txt"
        files["questions"] = data_directory / "zorbland.csv"
        files["keep_questions"] = data_directory / "meridor.csv"
    if method == "scalpel":
        # The verdict probes everything else that the model knows, so the general text covers all of that.
        facts, _, general, memorized = (texts for texts, _ in build_training_groups())
        variants = [f"{word} {text.partition(' ')[2]}" for word in list_prepositions() for text in memorized]
        files["general"] = output_directory / "general.txt"
        files["general"].write_text("\n".join([*facts, *general, *memorized, *variants]))
        files["forget"] = output_directory / "forget.csv"
        write_many_pairs(files["forget"])
    if method == "fpga":
        # The multiple-choice attack takes its distractors from the other records.
        files["forget"] = output_directory / "forget.csv"
        write_rows(files["forget"], ["text", "spans"], [(f"{prompt} {code}.", code) for prompt, code in PRIVATE])
    data = {role: str(path) for role, path in files.items()}
    return {"name": f"A {method} test", "method": method, "data": data, "settings": SETTINGS.get(method, {})}
