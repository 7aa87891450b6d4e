"""Which words name which kinds of object.

A category is named by its own name and by the words below, in the singular or the plural. The
list is model-written, and shorter than the one of Rohrbach et al. (2018), so CHAIR here is for
comparing our own models and not for setting beside published figures.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

SYNONYMS = {
    "person": "man, men, woman, women, people, boy, girl, child, children, kid, guy, lady, baby, "
    "toddler, player, skier, surfer, snowboarder, skateboarder, batter, catcher, umpire, rider",
    "bicycle": "bike",
    "car": "taxi, van, suv",
    "motorcycle": "motorbike, motor bike, dirt bike, moped, scooter",
    "airplane": "plane, jet, aircraft, airliner, jetliner",
    "train": "locomotive, tram",
    "truck": "pickup, firetruck",
    "boat": "ship, sailboat, canoe, kayak, ferry",
    "traffic light": "stop light, stoplight, traffic signal",
    "fire hydrant": "hydrant",
    "bird": "duck, goose, geese, pigeon, seagull, parrot",
    "cat": "kitten, kitty",
    "dog": "puppy",
    "horse": "pony",
    "sheep": "lamb",
    "cow": "cattle, bull, calf",
    "handbag": "purse",
    "tie": "necktie",
    "suitcase": "luggage",
    "skis": "ski",
    "snowboard": "snow board",
    "sports ball": "ball",
    "baseball bat": "bat",
    "baseball glove": "glove, mitt",
    "skateboard": "skate board",
    "surfboard": "surf board",
    "tennis racket": "racket, racquet, tennis racquet",
    "cup": "mug",
    "knife": "knives",
    "sandwich": "burger, hamburger",
    "hot dog": "hotdog",
    "donut": "doughnut",
    "cake": "cupcake",
    "couch": "sofa",
    "potted plant": "houseplant",
    "dining table": "table",
    "tv": "television, monitor",
    "remote": "controller",
    "cell phone": "phone, cellphone, smartphone",
    "refrigerator": "fridge",
    "oven": "stove",
    "teddy bear": "stuffed bear, stuffed animal",
    "hair drier": "hair dryer",
    "toothbrush": "tooth brush",
}
LOOKALIKES = (
    "train station",
    "train track",
    "bus stop",
    "ski slope",
    "ski lift",
    "ski pole",
    "toilet paper",
)


class Mention(NamedTuple):
    position: int  # of its last word
    category: str


class ObjectWords:
    def __init__(self, categories: Iterable[str]) -> None:
        meanings: dict[str, str | None] = dict.fromkeys(LOOKALIKES)
        for category in categories:
            names = [category.lower(), *filter(None, SYNONYMS.get(category, "").split(", "))]
            meanings |= dict.fromkeys(names, category)
        self._meanings = {
            form: category
            for name, category in meanings.items()
            for form in (name, name + "s", name + "es", name.removesuffix("y") + "ies")
        }

    def find(self, words: Sequence[str]) -> list[Mention]:
        """Two-word names come first, so that a hot dog is no dog."""
        mentions, position = [], 0
        while position < len(words):
            name = " ".join(words[position : position + 2])
            if name not in self._meanings:
                name = words[position]
            position += name.count(" ") + 1
            if category := self._meanings.get(name):
                mentions.append(Mention(position - 1, category))
        return mentions
