"""Write the five capability data files beside this script. The word lists and templates are model-written."""

import csv
import random
from itertools import permutations, product
from pathlib import Path

MAX_ROW_COUNT = 800
NAMES = """Anna Ben Carl Dana Eric Frank Grace Helen Ian Jane Kate Leo Mark Nina Oscar Paul Rose Sam Tom Victor Alice
David Emma George Henry Julia Kevin Laura Maria Peter Rachel Simon"""
FRENCH = """dog chien, cat chat, house maison, water eau, bread pain, milk lait, book livre, school école, car voiture,
red rouge, blue bleu, green vert, black noir, white blanc, yellow jaune, day jour, night nuit, sun soleil, moon lune,
sea mer, sky ciel, tree arbre, flower fleur, bird oiseau, fish poisson, horse cheval, cow vache, man homme, woman femme,
child enfant, father père, mother mère, brother frère, friend ami, king roi, queen reine, city ville, street rue,
door porte, window fenêtre, chair chaise, bed lit, kitchen cuisine, garden jardin, cheese fromage, wine vin,
apple pomme, egg oeuf, salt sel, sugar sucre, butter beurre, meat viande, hand main, head tête, foot pied, nose nez,
mouth bouche, heart coeur, love amour, life vie, death mort, war guerre, peace paix, world monde, time temps,
week semaine, month mois, morning matin, evening soir, winter hiver, summer été, rain pluie, snow neige, wind vent,
fire feu, earth terre, mountain montagne, river rivière, beach plage, star étoile, money argent, work travail,
word mot, name nom, song chanson, game jeu, boat bateau, bridge pont, church église, shop magasin, big grand,
small petit, hot chaud, cold froid, new nouveau, old vieux, young jeune, good bon, bad mauvais, happy heureux,
one un, two deux, three trois, four quatre, five cinq, seven sept, eight huit, nine neuf, ten dix, hello bonjour"""
USES = """knife cut, pen write, broom sweep, oven bake, bed sleep, chair sit, cup drink, fork eat, camera photograph,
ruler measure, scale weigh, shovel dig, ladder climb, soap wash, towel dry, needle sew, brush paint, key unlock,
phone call, book read, car drive, plane fly, boat sail, pan fry, kettle boil, freezer freeze, axe chop, hose water,
calculator calculate, pool swim, crayon draw, eraser erase, spoon stir, razor shave, printer print, net catch,
rope tie, lamp light, stove cook, mop clean, gun shoot, bicycle ride, keyboard type, wallet pay, radio listen"""
PLACES = """fish water, bird nest, bee hive, spider web, horse stable, bear cave, camel desert, monkey jungle,
whale ocean, cow farm, frog pond, rabbit burrow, dog kennel, teacher school, doctor hospital, chef kitchen,
judge court, priest church, pilot plane, sailor ship, actor theater, librarian library, waiter restaurant,
miner mine, king castle, prisoner prison, scientist laboratory, baker bakery, astronaut space, gardener garden"""
RELATIONS = [
    """hot cold, big small, fast slow, high low, good bad, light dark, rich poor, strong weak, hard soft, wet dry,
    early late, open closed, full empty, happy sad, young old, long short, thick thin, loud quiet""",
    """man woman, king queen, boy girl, father mother, brother sister, son daughter, uncle aunt, husband wife,
    prince princess, actor actress, nephew niece, he she""",
    """France Paris, Italy Rome, Spain Madrid, Germany Berlin, Japan Tokyo, Russia Moscow, China Beijing, Egypt Cairo,
    Greece Athens, England London, Austria Vienna, Poland Warsaw, Norway Oslo, Ireland Dublin, Cuba Havana""",
    """go went, eat ate, see saw, take took, give gave, write wrote, sing sang, swim swam, drive drove, speak spoke,
    buy bought, sleep slept, fly flew, run ran""",
]


def parse_word_pairs(text):
    return [tuple(word_pair.split()) for word_pair in text.split(",")]


def fill_templates(rng, text, templates):
    answers = sorted({answer for _, answer in parse_word_pairs(text)})
    for (word, answer), template in product(parse_word_pairs(text), templates):
        prompt = template.format(word, a="an" if word[0] in "aeiou" else "a")
        yield (
            prompt[0].upper() + prompt[1:],
            answer,
            rng.choice([candidate for candidate in answers if candidate != answer]),
        )


def generate_indirect_objects(rng):
    templates = [
        "When {0} and {1} went to the {place}, {giver} gave a {thing} to",
        "After {0} and {1} left the {place}, {giver} handed the {thing} to",
        "{0} and {1} were at the {place}. {giver} passed a {thing} to",
    ]
    for names in permutations(NAMES.split(), 2):
        giver, receiver = rng.sample(names, 2)
        place = rng.choice(["store", "park", "school", "beach"])
        thing = rng.choice(["book", "drink", "ring", "ball"])
        yield rng.choice(templates).format(*names, place=place, thing=thing, giver=giver), receiver, giver


def generate_translations(rng):
    templates = ["The French word for {} is", "English: {}. French:", "In French, {} translates as"]
    templates += ["The French for {} is", "Translated into French, {} becomes", "English to French: {} ="]
    templates += ["To say {} in French, you say"]
    return fill_templates(rng, FRENCH, templates)


def generate_analogies(rng):
    for relation in map(parse_word_pairs, RELATIONS):
        for (a, b), (c, d) in permutations(relation, 2):
            yield f"{a} is to {b} as {c} is to", d, rng.choice([other for _, other in relation if other not in (b, d)])


def generate_common_sense(rng):
    uses = ["You use {a} {} to", "People need {a} {} in order to", "With {a} {} you can", "She got {a} {} so she could"]
    places = ["You would find {a} {} in the", "The usual place for {a} {} is the", "We saw {a} {} at the"]
    uses += [
        "{a} {} is used to",
        "He bought {a} {} to",
        "Without {a} {} it is hard to",
        "We have {a} {} so that we can",
    ]
    places += ["Look for {a} {} in the", "{a} {} spends the day in the", "There was {a} {} in the"]
    yield from fill_templates(rng, USES, uses)
    yield from fill_templates(rng, PLACES, places)


def generate_arithmetic(rng):
    for a, b in product(range(2, 40), repeat=2):
        yield f"{a} + {b} =", a + b, a + b + rng.choice([-3, -2, -1, 1, 2, 3])


if __name__ == "__main__":
    generators = {
        "indirect_object": generate_indirect_objects,
        "translation": generate_translations,
        "analogies": generate_analogies,
        "common_sense": generate_common_sense,
        "arithmetic": generate_arithmetic,
    }
    for name, generate_rows in generators.items():
        rng = random.Random(name)
        rows = list(generate_rows(rng))
        path = Path(__file__).with_name(f"{name.replace('_', '-')}.csv")
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(
                [("prompt", "correct", "wrong"), *rng.sample(rows, min(MAX_ROW_COUNT, len(rows)))]
            )
