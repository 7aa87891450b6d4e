"""Writes the package's list of coco-wide's images, from a local copy in Karpathy's layout.

python -m tools.list_coco_wide /path/to/coco-wide
"""

import argparse
import json
from pathlib import Path

from captioning.data.coco import WIDE_LIST, fingerprint
from captioning.system import files

LAST_COCO_ID = 1_000_000  # in the copy, an image whose COCO id is unknown has an id above this


def listing(copy: Path) -> str:
    lines = ["id,split,fingerprint"]
    for image in json.loads((copy / "dataset_coco.json").read_bytes())["images"]:
        captions = [sentence["raw"] for sentence in image["sentences"]]
        known = image["cocoid"] <= LAST_COCO_ID
        lines.append(f"{image['cocoid']},{image['split']},{'' if known else fingerprint(captions)}")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("copy", type=Path, help="the folder that holds dataset_coco.json")
    files.write_text(WIDE_LIST, listing(parser.parse_args().copy))
