"""The explorer's state: its models, the uploaded photographs, and what was computed for each."""

import contextlib
import hashlib
import threading
from collections import OrderedDict, deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from captioning.data.images import load_image
from captioning.encoders.tiles import Box
from captioning.inference.caption import Caption
from captioning.inference.captioner import Captioner
from captioning.inference.request import Request
from captioning.model import has_marginal
from captioning.system.devices import seeded
from captioning.system.errors import CaptioningError
from captioning.viz import maps
from captioning.viz.figures import Row
from captioning.viz.overlays import ATTRIBUTIONS, Drawing

KEPT = 8  # how many uploads are kept in memory; none is written to disk
SIDE = 720  # the longest side of a photograph on the page, in pixels
MAX_MOVES = 30  # cells that the user may move for one model; each costs a beam search
READOUTS = {  # what the page says of each
    "argmax": "For each word, it reads the one cell that has the most attention.",
    "sample": "For each word, it reads one cell, drawn at random by its attention.",
    "expected": "For each word, it blends the cells by their attention, and reads the blend.",
    "marginal": "Each cell predicts the word alone, and the predictions are blended by attention.",
}


class PhotoExpired(CaptioningError):
    """Raised when an upload is no longer in memory. The page then sends it again."""


class Cancelled(Exception):
    """Ends an attribution that the page no longer wants."""


class Upload(NamedTuple):
    """A photograph from the page, with the features and attributions computed for it so far."""

    content: bytes
    shown: Image.Image
    features: dict[str, np.ndarray]  # by encoder, since models may share one
    attributions: dict[Hashable, dict[int, np.ndarray]]  # by caption and method, then by word

    def features_for(self, model: Captioner, region: Box | None) -> np.ndarray:
        def encode() -> np.ndarray:
            pixels = model.pixels(self.content, region)
            return model.encoder.encode(pixels[None], fill_batches=False)

        if region and model.encoder.tiles:  # all outside the region is greyed before encoding
            return encode()
        name = model.encoder.identity
        if name not in self.features:
            self.features[name] = encode()
        return self.features[name]


@dataclass(frozen=True)
class Query:
    """A request from the page, as it came in JSON. The mappings are keyed by the model's name."""

    photo: str  # the key that `Session.add` gave
    text: str | None = None
    whole: bool = False  # whether `text` is the whole caption, and not just its start
    region: Any = None
    readouts: Mapping[str, str] = field(default_factory=dict)
    moves: Mapping[str, Sequence[Sequence[int]]] = field(default_factory=dict)  # [word, cell] pairs
    words: Mapping[str, Sequence[int]] = field(default_factory=dict)  # to attribute or to draw
    method: str = ""  # of attribution
    map: str = "attention"
    style: maps.Style = "heat"

    def __post_init__(self) -> None:
        if self.method not in ("", *ATTRIBUTIONS):
            raise CaptioningError(f"Choose the method from: {', '.join(ATTRIBUTIONS)}.")
        if not all(isinstance(x, dict) for x in (self.readouts, self.moves, self.words)):
            raise CaptioningError("Give readouts, moves and words by the model's name.")
        if not all(isinstance(words, list) for words in self.words.values()):
            raise CaptioningError("Give a model's words as a list of their positions.")
        if not all(map(_are_moves, self.moves.values())):
            raise CaptioningError(f"Give a model's moves as up to {MAX_MOVES} [word, cell] pairs.")


def _are_moves(moves: Any) -> bool:
    is_short_list = isinstance(moves, list) and len(moves) <= MAX_MOVES
    return is_short_list and all([type(n) for n in move] == [int, int] for move in moves)


def readouts_of(model: Captioner) -> list[str]:
    """Returns the read-outs that the page offers for `model`, with its own first."""
    others = list(READOUTS) if model.settings.attention == "hard" else []
    others = [name for name in others if name != "marginal" or has_marginal(model.settings)]
    return list(dict.fromkeys([model.settings.readout, *others]))


class Answer:
    """One model's caption for a query, and the attributions of its words."""

    def __init__(self, name: str, model: Captioner, upload: Upload, query: Query) -> None:
        self.name, self.model, self.upload, self.query = name, model, upload, query
        readout = query.readouts.get(name, model.settings.readout)
        offered = readouts_of(model)
        if readout not in offered:
            raise CaptioningError(f"Choose the read-out of {name} from: {', '.join(offered)}.")
        given = model.request(query.text, query.region, readout, whole=bool(query.whole))
        self.given, self.features = given, upload.features_for(model, given.region)
        caption, moves = self._search(given), query.moves.get(name, ())
        for word, cell in moves:
            caption = self._search(_with_move(given, caption, word, cell))
        self.caption = replace(caption, forced=len(given.words), moved=[word for word, _ in moves])
        self.replay = replace(given, words=caption.words, maps=self.caption.unrepeatable_maps)
        self.chosen = [n for n in range(len(caption.words)) if n in query.words.get(name, ())]

    def _search(self, request: Request) -> Caption:
        with seeded(0, self.model.encoder.device):  # so that a repeated query samples alike
            return self.model.describe(self.features, [self.upload.shown], request)[0]

    def _usual_text(self) -> str | None:
        """Returns the caption by the model's own read-out, if another one is chosen."""
        usual = self.model.settings.readout
        if self.given.readout == usual:
            return None
        return self._search(replace(self.given, readout=usual)).text

    def attributions(self, method: str) -> dict[int, np.ndarray]:
        """Returns the attributions computed so far for this caption, by the word's position."""
        replay = self.replay
        held = None if replay.maps is None else replay.maps.tobytes()
        key = self.name, replay.region, replay.readout, tuple(replay.words), held, method
        return self.upload.attributions.setdefault(key, {})

    def attribute(self) -> None:
        """Computes the attributions of those chosen words that have none yet."""
        made = self.attributions(self.query.method)
        wanted = [n for n in self.chosen if n not in made]
        if wanted:
            image = self.model.image_tensor(self.upload.content, self.replay.region)
            found = self.model.probe(self.replay).attribute(image, wanted, self.query.method)
            made.update(zip(wanted, found, strict=True))

    def as_json(self) -> dict[str, Any]:
        facts = ("text", "readout", "confidence", "unfamiliar", "cut", "forced", "moved")
        drawing, attributions = self.caption.drawing(), {}
        for method in ATTRIBUTIONS:
            made = self.attributions(method)
            if made:
                drawn = drawing.attributed(method, np.stack(list(made.values())))
                pairs = zip(drawn.weights.tolist(), drawn.peaks, strict=True)
                attributions[method] = dict(zip(made, pairs, strict=True))
        return {
            **self.caption.details(),
            **{fact: getattr(self.caption, fact) for fact in facts},
            "name": self.name,
            "tiles": bool(self.model.encoder.tiles),
            "visible": None if drawing.visible is None else drawing.visible.tolist(),
            "hard": drawing.hard,
            "movable": self.caption.reads_one_cell,
            "usual_text": self._usual_text(),
            "attributions": attributions,
        }

    def figure_rows(self) -> list[Row]:
        """Returns this model's rows of a saved figure.

        The first has the maps of the chosen words, or of all words if none is chosen for any model.
        A second has any attributions of those words.
        """
        caption, query = self.caption, self.query
        drawing = caption.drawing(
            "attention" if caption.posterior is None else query.map, query.style
        )
        own = caption.readout == self.model.settings.readout
        name = self.name if own else f"{self.name} ({caption.readout})"
        words = self.chosen if any(query.words.values()) else range(len(caption.words))
        made = self.attributions(query.method)
        rows = [(f"{name}: {caption.text}", _only(drawing, words))]
        done = [n for n in words if n in made]
        if done:
            found = _only(drawing, done).attributed(query.method, np.stack([made[n] for n in done]))
            rows.append((f"{name}, by {query.method}", found))
        return rows


def _only(drawing: Drawing, words: Sequence[int]) -> Drawing:
    """Returns the drawing with only the words at these positions."""
    return replace(
        drawing,
        words=[drawing.words[n] for n in words],
        weights=drawing.weights[list(words)],
        picture_share=drawing.picture_share and [drawing.picture_share[n] for n in words],
        marks={new: drawing.marks.get(n, "") for new, n in enumerate(words)},
    )


def _with_move(given: Request, caption: Caption, word: int, cell: int) -> Request:
    """Returns a request in which the model must read `cell` for the word at position `word`.

    The earlier words and their cells stay. The rest is decoded afresh, except for any words that
    the user gave.
    """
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


class Session:
    """Holds the models and the recent uploads, and answers the page's queries.

    Hold `lock` while calling its methods. One request at a time is enough to use all the cores.
    """

    def __init__(self, models: Mapping[str, Captioner]) -> None:
        self.models = models
        self.lock = threading.Lock()
        self.cancelled: deque[str] = deque(maxlen=100)  # job ids; adding one needs no lock
        self._uploads: OrderedDict[str, Upload] = OrderedDict()

    def add(self, content: bytes) -> tuple[str, Image.Image]:
        """Stores a photograph. Returns its key, and the picture to show on the page."""
        key = hashlib.sha256(content).hexdigest()
        if key not in self._uploads:
            self._uploads[key] = Upload(content, maps.fit(load_image(content, SIDE), SIDE), {}, {})
            if len(self._uploads) > KEPT:
                self._uploads.popitem(last=False)
        return key, self._uploads[key].shown

    def answer(self, query: Query) -> list[Answer]:
        key = str(query.photo)
        if key not in self._uploads:
            raise PhotoExpired("That photograph is no longer here. Choose it again.")
        self._uploads.move_to_end(key)
        return [Answer(*named, self._uploads[key], query) for named in self.models.items()]

    def attribute(self, answer: Answer, job: str) -> None:
        """Computes an answer's attributions. If `job` is cancelled, it stops at the next pass."""

        def check(*_: object) -> None:
            if job in self.cancelled:
                raise Cancelled

        with answer.model.encoder.register_forward_pre_hook(check), contextlib.suppress(Cancelled):
            answer.attribute()
