import numpy as np
import pytest

from captioning.data.dataset import BoxFile
from captioning.encoders.tiles import grid_boxes
from captioning.evaluation.grounding import (
    Attended,
    Boxes,
    cover,
    grounding,
    hallucination,
    movement,
    swap_test,
)
from captioning.evaluation.object_words import SYNONYMS, ObjectWords
from captioning.runs.folder import Run


def attended(words, maps):
    return Attended(1, words, maps, grid_boxes(*maps.shape[1:]))


@pytest.fixture
def boxes(write_json):
    """In a 300x100 picture, a dog fills the top right cell of 3x3, and a person the rest."""
    instances = {
        "images": [{"id": 1, "width": 300, "height": 100}],
        "categories": [
            {"id": n, "name": name} for n, name in enumerate(["dog", "person", "hot dog", "cat"])
        ],
        "annotations": [
            {"id": 1, "image_id": 1, "category_id": 0, "bbox": [200, 0, 100, 100 / 3]},
            {"id": 2, "image_id": 1, "category_id": 1, "bbox": [0, 0, 300, 100]},
        ],
    }
    return Boxes([BoxFile(write_json("instances.json", instances))], [1])


def test_mass_peak_and_their_chance_levels(boxes):
    maps = np.zeros((4, 9))
    maps[1, [2, 4]], maps[3, [2, 6]] = (0.6, 0.4), (0.2, 0.8)
    found = grounding(boxes, [attended(["man", "puppies", "cat", "dog"], maps.reshape(4, 3, 3))])
    assert found == pytest.approx(
        {"words": 2, "mass": 0.4, "peak": 0.5, "uniform": 1 / 9, "centre": 0}
    )


def test_uniform_attention_scores_its_chance_level(boxes):
    found = grounding(boxes, [attended(["dog"], np.full((1, 3, 3), 1 / 9))])
    assert found["mass"] == pytest.approx(1 / 9) == found["peak"]


def test_chair(boxes):
    captions = [["a", "man", "and", "a", "dog"], ["hot", "dogs", "and", "a", "cat"]]
    found = hallucination(
        boxes,
        [Attended(1, words, None, None) for words in captions],
        [[["a", "dog"]], [["a", "kitten"]]],
    )
    assert found == {"chair_i": 25, "chair_s": 50, "objects_right": 50}


def test_scenes_are_broken_down_by_their_number_of_objects(runs):
    scores = Run(runs / "soft").summary()["test"]
    parts = scores["by_objects"]
    assert sum(part["images"] for part in parts.values()) == 7
    assert scores["grounding"]["references"]["words"] == sum(
        5 * int(n) * p["images"] for n, p in parts.items()
    )
    assert scores["cider"] == pytest.approx(
        sum(p["cider"] * p["images"] for p in parts.values()) / 7
    )


def test_a_grid_that_is_not_square(boxes):
    maps = np.zeros((1, 3, 6))
    maps[0, 0, 3:5] = 0.3, 0.7
    found = grounding(boxes, [attended(["dog"], maps)])
    assert (found["mass"], found["peak"]) == (pytest.approx(0.7), 1)


def test_the_swap_test(boxes):
    on_dog, elsewhere = np.eye(9)[[2, 6]].reshape(2, 3, 3)
    right, swapped, stuck = (
        attended(["man", "dog", "cat", "puppy"], np.stack([*maps, elsewhere, elsewhere]))
        for maps in ((elsewhere, on_dog), (on_dog, elsewhere), (on_dog, on_dog))
    )
    assert [swap_test(boxes, [c])["swap"] for c in (right, swapped, stuck)] == [1, 0, 0.5]
    assert swap_test(boxes, [right, stuck]) == {"pairs": 2, "swap": 0.75}
    assert swap_test(boxes, []) == {"pairs": 0, "swap": None}


def test_movement():
    captions = [
        np.eye(4)[cells].reshape(-1, 2, 2) for cells in ([0, 0, 0], [1, 3, 1, 2], [2], [0, 1])
    ]
    assert movement(captions) == {"cells_read": 7 / 4, "one_cell": 50}


def test_overlapping_cells_are_scored_by_their_own_boxes():
    cells = np.array([[(0, 0, 0.6, 1), (0.4, 0, 1, 1)]])
    share, centre_inside = cover([(0, 0, 0.6, 1)], cells)
    assert share[0] == pytest.approx([1, 1 / 3]) and centre_inside.tolist() == [[True, False]]


@pytest.mark.parametrize(
    ("caption", "objects"),
    [
        ("a baby elephant and two adult giraffes", "elephant,giraffe"),
        ("a baby on a passenger train by the train tracks", "person,train"),
        ("skies above their manes", ""),
        ("a computer on a desk near a motor cycle", "laptop,dining table,motorcycle"),
        ("the toilet has its seat up", "toilet"),
        ("women with knives on the seat of the buses", "person,knife,chair,bus"),
        ("ponies and calves eat hot dogs", "horse,cow,hot dog"),
    ],
)
def test_chairs_rules(caption, objects):
    found = ObjectWords(SYNONYMS).find(caption.split())
    assert ",".join(mention.category for mention in found) == objects and len(SYNONYMS) == 80
