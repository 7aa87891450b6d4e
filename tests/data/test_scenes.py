import json
import re

import numpy as np
from PIL import Image

from captioning.data import scenes
from tests.support import snapshot


def test_captions_and_boxes_are_true_to_the_pixels(toy):
    for image in json.loads((toy / "dataset_scenes.json").read_text())["images"]:
        pixels = np.asarray(Image.open(toy / "scenes" / image["filename"]))
        instances = json.loads((toy / "annotations" / "instances_scenes.json").read_text())
        boxes = [box for box in instances["annotations"] if box["image_id"] == image["imgid"]]
        names = [instances["categories"][box["category_id"] - 1]["name"] for box in boxes]
        assert len(boxes) in (2, 3) and boxes == sorted(boxes, key=lambda box: box["bbox"])
        for name, box in zip(names, boxes, strict=True):
            ys, xs = np.nonzero((pixels == scenes.COLOURS[name.split()[0]]).all(-1))
            np.testing.assert_allclose(
                [xs.min(), ys.min(), np.ptp(xs), np.ptp(ys)], box["bbox"], atol=5
            )
        captions = {sentence["raw"] for sentence in image["sentences"]}
        assert len(captions) == 5 and all(re.search(".*".join(names), text) for text in captions)


def test_scenes_are_seeded(tmp_path):
    for name in "ab":
        scenes.write_scenes(tmp_path / name, {"train": 3})
    assert sorted(snapshot(tmp_path / "a").values()) == sorted(snapshot(tmp_path / "b").values())
