"""Seeded word problems that a small model answers correctly about a third of the time."""

import random

_NAMES = ("Ana", "Ben", "Chen", "Dara", "Eli", "Farah", "Gus", "Hana", "Ivan", "Jo", "Kofi", "Lena")
_ITEMS = ("apples", "pens", "eggs", "cards", "stamps", "cookies", "marbles", "books", "shells", "nails")
_FIRST_SENTENCES = (
    "{name} has {group_count} boxes with {group_size} {items} in each.",
    "{name} buys {group_count} bags of {items}, with {group_size} in each bag.",
    "{name} collects {group_size} {items} a day for {group_count} days.",
    "{name} has {group_count} shelves, and each holds {group_size} {items}.",
)
_GAINS = ("buys {} more {}", "finds {} more {}", "is given {} more {}")
_LOSSES = ("gives away {} {}", "loses {} {}", "sells {} {}")


def generate_word_problem(seed: int, index: int) -> tuple[str, str]:
    """Return a problem and its answer: one multiplication, then one or two additions or subtractions."""
    rng = random.Random(f"{seed}/{index}")
    name, items = rng.choice(_NAMES), rng.choice(_ITEMS)
    group_count, group_size = rng.randint(3, 9), rng.randint(6, 19)
    sentences = [
        rng.choice(_FIRST_SENTENCES).format(
            name=name, items=items, group_count=group_count, group_size=group_size
        )
    ]
    total = group_count * group_size
    for _ in range(rng.randint(1, 2)):
        change = rng.choice([rng.randint(2, 30), -rng.randint(2, min(30, total // 2))])
        total += change
        sentences.append(
            f"Then {name} {rng.choice(_GAINS if change > 0 else _LOSSES).format(abs(change), items)}."
        )
    return " ".join([*sentences, f"How many {items} does {name} have now?"]), str(total)
