"""The models behind the page, and the photographs that they have encoded."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from captioning.data.images import load_image
from captioning.encoders.tiles import Box
from captioning.inference.caption import Caption
from captioning.inference.captioner import Captioner
from captioning.inference.request import Request, Steering
from captioning.system.devices import seeded
from captioning.system.errors import CaptioningError
from captioning.viz import maps
from captioning.viz.overlays import ATTRIBUTIONS, Drawing

KEPT = 8  # photographs, in memory alone
SIDE = 720  # of a photograph as it is shown
MAX_MOVES = 30  # for a model; each is a search
MAPS = {
    "attention": "where the model looked before it chose the word",
    **{method: quantity for method, (quantity, _) in ATTRIBUTIONS.items()},
}
Move = Sequence[int]  # a word's place in the caption, and the cell that it is made to read


class PhotoExpired(CaptioningError):
    """The page answers this by sending the photograph again."""


class Upload(NamedTuple):
    content: bytes
    shown: Image.Image
    features: dict[str, np.ndarray]  # by encoder, since models may share one

    def features_for(self, model: Captioner, region: Box | None) -> np.ndarray:
        def encode() -> np.ndarray:
            pixels = model.pixels(self.content, region)
            return model.encoder.encode(pixels[None], fill_batches=False)

        if region and model.encoder.tiles:  # then the region changes the pixels
            return encode()
        if (name := model.encoder.identity) not in self.features:
            self.features[name] = encode()
        return self.features[name]


@dataclass(frozen=True)
class Query:
    """What the page asks for, as it came in JSON. `Steering` checks the text and the region."""

    photo: str  # the key that `Session.add` gave
    text: str | None = None
    whole: bool = False
    region: Any = None
    moves: Mapping[str, Sequence[Move]] = field(default_factory=dict)  # by model, in order
    map: str = "attention"
    style: maps.Style = "heat"

    def __post_init__(self) -> None:
        if self.map not in list(MAPS):
            raise CaptioningError(f"There is no such map. Choose from: {', '.join(MAPS)}.")
        if not isinstance(self.moves, dict) or not all(map(_are_moves, self.moves.values())):
            raise CaptioningError(f"Give a model's moves as up to {MAX_MOVES} [word, cell] pairs.")


def _are_moves(moves: Any) -> bool:
    is_short_list = isinstance(moves, list) and len(moves) <= MAX_MOVES
    return is_short_list and all([type(n) for n in move] == [int, int] for move in moves)


Answer = dict[str, tuple[Caption, Drawing]]  # by model


class Session:
    """Hold `lock` while calling it. One request at a time is enough to use all the cores."""

    def __init__(self, models: Mapping[str, Captioner]) -> None:
        self.models = models
        self.lock = threading.Lock()
        self._uploads: OrderedDict[str, Upload] = OrderedDict()
        self._last: tuple[Query, Answer] | None = None

    def add(self, content: bytes) -> tuple[str, Image.Image]:
        """Returns the photograph's key, and it as a viewer shows it."""
        key = hashlib.sha256(content).hexdigest()
        if key not in self._uploads:
            shown = maps.fit(load_image(content, SIDE), SIDE)
            self._uploads[key] = Upload(content, shown, {})
            if len(self._uploads) > KEPT:
                self._uploads.popitem(last=False)
        return key, self._uploads[key].shown

    def answer(self, query: Query) -> Answer:
        """The last answer is kept, so that saving its figure need not attribute the words again."""
        if (key := str(query.photo)) not in self._uploads:
            raise PhotoExpired("That photograph is no longer here. Choose it again.")
        self._uploads.move_to_end(key)
        if not self._last or replace(self._last[0], style=query.style) != query:
            upload = self._uploads[key]
            self._last = (
                query,
                {
                    name: _answer(model, upload, query, query.moves.get(name, ()))
                    for name, model in self.models.items()
                },
            )
        return {
            name: (caption, replace(drawing, style=query.style))
            for name, (caption, drawing) in self._last[1].items()
        }


def _answer(
    model: Captioner, upload: Upload, query: Query, moves: Sequence[Move]
) -> tuple[Caption, Drawing]:
    given = Steering.of(
        model.vocabulary, model.settings.max_words, query.text, query.region, bool(query.whole)
    )
    features = upload.features_for(model, given.region)

    def search(steering: Steering) -> Caption:
        request = Request(*model.decoding(1 if given.whole else None, None), steering=steering)
        with seeded(0, model.encoder.device):  # so that sampled cells are the same again
            return model.describe(features, [upload.shown], request)[0]

    caption = search(given)
    for word, cell in moves:
        caption = search(_with_move(given, caption, word, cell))
    caption = replace(caption, forced=len(given.words), moved=[word for word, _ in moves])
    if query.map == "attention":
        return caption, caption.drawing()
    found = model.attribute(
        upload.content,
        caption.text,
        query.map,  # type: ignore[arg-type]
        region=given.region,
        attention=caption.unrepeatable_maps,
    )
    return caption, caption.drawing().attributed(query.map, found)


def _with_move(given: Steering, caption: Caption, word: int, cell: int) -> Steering:
    """The earlier words and their cells stay. From `word` on, all that was not given is free."""
    if not caption.reads_one_cell:
        raise CaptioningError("Only a model that reads one cell for each word has a cell to move.")
    if not (0 <= word < len(caption.words) and 0 <= cell < caption.attention[0].size):
        raise CaptioningError("There is no such word or cell. Choose them again.")
    if caption.visible is not None and not caption.visible.flat[cell]:
        raise CaptioningError("Steering hides that cell. Choose one in the blue outline.")
    weights = caption.attention[: word + 1].copy()
    weights[word] = 0
    weights[word].flat[cell] = 1
    return replace(given, words=caption.words[: max(word, len(given.words))], maps=weights)
