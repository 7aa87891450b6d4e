"""Caption photographs with the ONNX files beside this script, one line for each.

    pip install onnxruntime numpy pillow
    python caption.py photo.jpg

From Python: `from caption import Model`, and then `Model().caption("photo.jpg")["sentence"]`.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import onnxruntime
from PIL import Image

from captioning.data.images import as_shown  # export puts the function itself here

PAD, START, END, UNKNOWN = range(4)


class Hypothesis(NamedTuple):
    tokens: list[int]  # the first is START
    log_prob: float
    maps: list[np.ndarray]
    state: dict[str, np.ndarray]


class Model:
    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        self.config = json.loads(Path(folder, "onnx.json").read_bytes())
        self.encoder, self.start, self.step = (
            onnxruntime.InferenceSession(
                Path(folder, f"{name}.onnx"), providers=["CPUExecutionProvider"]
            )
            for name in ("encoder", "start", "step")
        )

    def caption(self, photo: str | Path | IO[bytes], beam: int | None = None) -> dict[str, Any]:
        """Returns the caption, its sentence, its words and their maps (words, rows, columns)."""
        size = self.config["image_size"]
        with Image.open(photo) as image:
            image.draft("RGB", (2 * size, 2 * size))
            pixels = as_shown(image).resize((size, size), Image.Resampling.BICUBIC)
        cells = run(self.encoder, {"pixels": np.asarray(pixels)[None]})
        best = self.search(run(self.start, cells), beam or self.config["beam"])
        words = [self.config["words"][token] for token in best.tokens if token > UNKNOWN]
        cut = best.tokens[-1] != END  # it reached the length limit before it ended
        return {
            "caption": self.joined(words, as_sentence=False),
            "sentence": self.joined(words, as_sentence=True, cut=cut),
            "cut": cut,
            "words": words,
            "log_prob": best.log_prob,
            "attention": np.array(best.maps[: len(words)]),
        }

    def search(self, first: dict[str, np.ndarray], beam: int) -> Hypothesis:
        """Beam search. A caption that ends keeps its place, so the beam narrows."""
        going = [Hypothesis([START], 0.0, [], first)]
        ended: list[Hypothesis] = []
        for _ in range(self.config["max_words"]):
            found = [longer for one in going for longer in self.continuations(one, beam)]
            found = sorted(found, key=lambda one: -one.log_prob)[: beam - len(ended)]
            ended += [one for one in found if one.tokens[-1] == END]
            going = [one for one in found if one.tokens[-1] != END]
        for one in going:  # at the limit, it ends if the end is its likeliest token
            ended += [last for last in self.continuations(one, 1) if last.tokens[-1] == END]
        penalty = self.config["length_penalty"]
        return max(ended or going, key=lambda one: one.log_prob / len(one.maps) ** penalty)

    def continuations(self, so_far: Hypothesis, count: int) -> list[Hypothesis]:
        """The `count` likeliest hypotheses that extend `so_far` by one token."""
        tokens, said = so_far.tokens, so_far.tokens[1:]
        word, position = (np.array([[n]], np.int64) for n in (tokens[-1], len(said)))
        out = run(self.step, so_far.state | {"word": word, "position": position})
        log_probs, maps = out.pop("log_probs"), [*so_far.maps, out.pop("attention")]
        log_probs[[PAD, START, UNKNOWN] + ([] if said else [END])] = -np.inf
        size = self.config["no_repeat"]
        for n in range(len(said) - size + 1) if size else ():
            if said[n : n + size - 1] == said[len(said) - size + 1 :]:
                log_probs[said[n + size - 1]] = -np.inf
        state = so_far.state | {name.removeprefix("next_"): x for name, x in out.items()}
        return [
            Hypothesis(
                [*tokens, int(token)], so_far.log_prob + float(log_probs[token]), maps, state
            )
            for token in np.argsort(-log_probs)[:count]
            if np.isfinite(log_probs[token])
        ]

    def joined(self, words: list[str], as_sentence: bool, cut: bool = False) -> str:
        """The words as text. A sentence has capitals, and ends in "..." if it was `cut` off."""
        style, text = self.config["sentence" if as_sentence else "caption"], ""
        for before, word in zip([None, *words], words, strict=False):
            spaceless = (
                before in (None, *style["no_space_after"])
                or word in style["no_space_before"]
                or (before in style["unspaced"] and word in style["unspaced"])
            )
            word = style["spellings"].get(word, word)
            if as_sentence and before in (None, *style["stops"]):
                word = word[0].title() + word[1:]
            text += word if spaceless else f" {word}"
        if as_sentence:
            text += "..." if cut else style["full_stops"].get(words[-1], ".")
        return text


def run(session: Any, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    outputs = session.run(None, {x.name: inputs[x.name] for x in session.get_inputs()})
    return dict(zip((x.name for x in session.get_outputs()), outputs, strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", nargs="+")
    parser.add_argument("--beam", type=int, help="beam width (default: the model's own)")
    parser.add_argument("--sentence", action="store_true", help="add capitals and a full stop")
    parser.add_argument("--json", action="store_true", help="print JSON, with each word's map")
    flags = parser.parse_args()
    if flags.beam is not None and flags.beam < 1:
        parser.error(f"--beam cannot be {flags.beam}. Give 1 or more.")
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    Image.MAX_IMAGE_PIXELS = 250_000_000  # Pillow's own limit is below a phone's photograph
    model, failed = Model(), False
    for photo in flags.photos:
        try:
            result = model.caption(photo, flags.beam)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            print(f"Error: {photo} cannot be read ({error}). Check the file.", file=sys.stderr)
            result, failed = {"caption": "", "sentence": "", "error": str(error)}, True
        if result.get("cut"):
            print(f"Warning: the caption of {photo} was cut off.", file=sys.stderr)
        if flags.json:
            print(json.dumps({"image": photo, **result}, default=np.ndarray.tolist), flush=True)
        else:
            print(result["sentence" if flags.sentence else "caption"], flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
