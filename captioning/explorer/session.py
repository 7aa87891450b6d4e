"""The models behind the page, and the photographs that they have encoded."""

import hashlib
import io
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from captioning.data.images import load_image, load_pixels
from captioning.inference.caption import Caption
from captioning.inference.captioner import Captioner
from captioning.inference.request import Request, Steering
from captioning.system.errors import CaptioningError
from captioning.viz import maps
from captioning.viz.overlays import Drawing

KEPT = 32  # photographs, in memory alone
SIDE = 720  # of a photograph as it is shown
MAPS = {"attention": "Where the model looked before it chose the word."}


class PhotoExpired(CaptioningError):
    """The page answers this by sending the photograph again."""


class Encoded(NamedTuple):
    photo: Image.Image
    features: dict[str, np.ndarray]  # by encoder, since models may share one


@dataclass(frozen=True)
class Query:
    """What the page asks for. It comes as JSON, so any field may hold anything."""

    photo: str  # the key that `Session.add` gave
    text: str | None = None
    whole: bool = False
    region: Any = None
    moves: Mapping[str, Sequence[Sequence[int]]] = field(default_factory=dict)
    map: str = "attention"
    style: maps.Style = "heat"

    def __post_init__(self) -> None:
        if not isinstance(self.moves, dict):
            raise CaptioningError("Give the moves as an object, with a list for each model.")


class Session:
    """Hold `lock` while calling it. One request at a time is enough to use all the cores."""

    def __init__(self, models: Mapping[str, Captioner]) -> None:
        self.models = models
        self._photos: OrderedDict[str, Encoded] = OrderedDict()
        self.lock = threading.Lock()

    def add(self, content: bytes) -> tuple[str, Image.Image]:
        """Encode a photograph, unless it is known. Returns its key, and it as a viewer shows it."""
        key = hashlib.sha256(content).hexdigest()
        if key not in self._photos:
            photo = maps.fit(load_image(io.BytesIO(content), SIDE), SIDE)
            encoders = {model.encoder.identity: model.encoder for model in self.models.values()}
            features = {
                name: encoder.encode(load_pixels(io.BytesIO(content), encoder.size)[None])
                for name, encoder in encoders.items()
            }
            self._photos[key] = Encoded(photo, features)
            if len(self._photos) > KEPT:
                self._photos.popitem(last=False)
        return key, self._photos[key].photo

    def answer(self, query: Query) -> dict[str, tuple[Caption, Drawing]]:
        """Each model's caption, and the maps that were asked for."""
        if (key := str(query.photo)) not in self._photos:
            raise PhotoExpired("That photograph is no longer here. Choose it again.")
        self._photos.move_to_end(key)
        photo, features = self._photos[key]
        results = {}
        for name, model in self.models.items():
            steering = Steering.of(model.vocabulary, query.text, query.region, bool(query.whole))
            request = Request(*model.decoding(1 if query.whole else None, None), steering=steering)
            torch.manual_seed(0)  # so that a saved figure has the cells that the page showed
            (caption,) = model.describe(features[model.encoder.identity], [photo], request)
            results[name] = caption, caption.drawing(query.map, query.style)
        return results
