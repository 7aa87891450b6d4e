"""The models behind the page, and the photographs that they have encoded."""

import hashlib
import io
import threading
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps

from captioning.data.images import load_image, load_pixels
from captioning.inference.caption import Caption
from captioning.inference.captioner import Captioner
from captioning.inference.request import Request, Steering
from captioning.system.errors import CaptioningError

KEPT = 32  # photographs, in memory alone
SIDE = 720  # of a photograph as it is shown


class Forgotten(CaptioningError):
    pass


class Encoded(NamedTuple):
    photo: Image.Image
    features: dict[str, np.ndarray]  # by encoder, since models may share one


class Session:
    """One request is worked on at a time: each would use all the cores."""

    def __init__(self, models: Mapping[str, Captioner]) -> None:
        self.models = models
        self._photos: OrderedDict[str, Encoded] = OrderedDict()
        self.lock = threading.Lock()

    def add(self, content: bytes) -> tuple[str, Image.Image]:
        """Encode a photograph, unless it is known. Returns its key, and it as a viewer shows it."""
        key = hashlib.sha256(content).hexdigest()
        with self.lock:
            if key not in self._photos:
                photo = ImageOps.contain(load_image(io.BytesIO(content), SIDE), (SIDE, SIDE))
                encoders = {model.encoder.identity: model.encoder for model in self.models.values()}
                features = {
                    name: encoder(load_pixels(io.BytesIO(content), encoder.size)[None])
                    for name, encoder in encoders.items()
                }
                self._photos[key] = Encoded(photo, features)
                if len(self._photos) > KEPT:
                    self._photos.popitem(last=False)
            return key, self._photos[key].photo

    def captions(self, key: str, text: Any, region: Any, whole: bool) -> dict[str, Caption]:
        with self.lock:
            if key not in self._photos:
                raise Forgotten("That photograph is no longer here. Choose it again.")
            self._photos.move_to_end(key)
            photo, features = self._photos[key]
            results = {}
            for name, model in self.models.items():
                steering = Steering.of(model.vocabulary, text, region, whole)
                request = Request(*model.decoding(1 if whole else None, None), steering=steering)
                torch.manual_seed(0)  # so that a saved figure has the cells that the page showed
                (results[name],) = model.describe(
                    features[model.encoder.identity], [photo], request
                )
            return results
