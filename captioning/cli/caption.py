"""`captioning caption` and `captioning explain`, with their text, JSON and CSV output."""

import hashlib
import io
import itertools
import json
import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from PIL import Image
from PIL.PngImagePlugin import PngInfo
from tyro.conf import DisallowNone, Positional

from captioning.cli.flags import ModelFlags, Opening, parse
from captioning.system import files
from captioning.system.console import progress, say
from captioning.system.errors import CaptioningError
from captioning.viz import overlays
from captioning.viz.tables import csv_line

if TYPE_CHECKING:
    from captioning.inference.caption import Caption


@dataclass(frozen=True, kw_only=True)
class CaptionFlags(ModelFlags):
    """Caption photographs. An unreadable file is reported and skipped; the exit code is then 1."""

    photos: Positional[list[Path]]
    """Photographs, or folders of them."""
    overlay: Path | None = None
    """Draw each photograph's attention into this folder."""
    map: Literal["attention", "posterior"] = "attention"
    """Draw the attention before each word, or the posterior over cells given the word (votes)."""
    style: Literal["heat", "spotlight"] = "heat"
    """heat draws a map in colour; spotlight dims the rest of the photograph."""
    gif: bool = True
    """With --overlay, draw an animation too."""
    top: int | None = None
    """List this many captions with their scores, the best first. The beam is at least as wide."""
    no_repeat: int | None = None
    """Forbid repeated phrases of this many words; 0 allows all repeats. Default: the model's."""
    prefix: DisallowNone[str | None] = None
    """Start every caption with these words."""
    region: str | None = None
    """Attend only to this box: left,top,right,bottom, from 0 to 1, such as 0,0.5,0.5,1."""
    details: bool = False
    """With --json, add each word's probability, alternatives and maps."""
    csv: bool = False
    """Print only a CSV table, with a row for each photograph."""
    sidecars: bool = False
    """Save each caption as photo.txt beside its photograph, unless that has a caption already."""


def run_caption(arguments: Sequence[str]) -> int:
    flags = parse(CaptionFlags, "caption", arguments)
    if flags.json and flags.csv:
        raise CaptioningError("--json and --csv cannot be combined. Give one of them.")
    if flags.details and not flags.json:
        raise CaptioningError("--details adds to the JSON. Give --json too.")
    if not flags.photos:
        raise CaptioningError("Give a photograph or a folder after the model.")
    from captioning.data.images import photos_at

    photos = [photo for path in flags.photos for photo in photos_at(path)]
    sidecars = None
    if flags.sidecars:
        from captioning.inference.sidecars import Sidecars  # the readers are slow to import

        sidecars = Sidecars(photos)

    results = flags.open(flags.model).caption_many(
        photos,
        beam=flags.beam,
        readout=flags.readout,
        top=1 if flags.top is None else flags.top,
        no_repeat=flags.no_repeat,
        prefix=flags.prefix,
        region=flags.region,
    )
    drawn = OverlayFiles(flags.overlay, flags) if flags.overlay else None
    failed = False
    if flags.csv:
        start_csv()
    with progress(results, "Captioning", "image", total=len(photos)) as bar:
        for photo, result in zip(photos, bar, strict=True):
            if sys.stderr.isatty():
                bar.clear()  # it is drawn again below the result
            line = record(photo, result, bool(flags.top), flags.details)
            if flags.json or flags.csv:
                say(json.dumps(line) if flags.json else as_csv(line))
            if isinstance(result, CaptioningError):
                failed = True
                say(f"Error: {result}", aside=True)
                continue
            if not (flags.json or flags.csv):
                say(as_text(line))
                say(warnings(result), aside=True)
            if drawn:
                drawn.draw(photo, result)
            if sidecars:
                sidecars.write(photo, result.sentence)
    if sidecars:
        kept = f"{sidecars.kept:,} were already there and were left alone"
        say(f"Sidecars: {sidecars.written:,} written; {kept}.", aside=True)
    if drawn and drawn.written:
        place = drawn.written[0] if len(drawn.written) == 1 else flags.overlay
        say(f"Overlays: {place}", aside=True)
    return int(failed)


@dataclass(frozen=True, kw_only=True)
class ExplainFlags(Opening):
    """Show where a model looks for each word of your own caption, and how likely it finds it."""

    model: Positional[str]
    """A run folder, a model file, demo-soft, demo-hard, demo-best or hf://owner/name."""
    photo: Positional[Path]
    """The photograph."""
    text: Positional[str]
    """The caption, in quotes."""
    readout: str | None = None
    """The read-out: expected, argmax, sample, marginal or module:Class. Default: the model's."""
    region: str | None = None
    """Attend only to this box: left,top,right,bottom, from 0 to 1, such as 0,0.5,0.5,1."""
    json: bool = False
    """Print only JSON, which includes the maps."""


def run_explain(arguments: Sequence[str]) -> None:
    flags = parse(ExplainFlags, "explain", arguments)
    from captioning.viz.tables import Table

    model = flags.open(flags.model)
    result = model.explain(flags.photo, flags.text, readout=flags.readout, region=flags.region)
    if flags.json:
        say(json.dumps(record(flags.photo, result, details=True)))
        return
    columns = {
        "word": [f"{word} (unknown)" if word in result.unknown else word for word in result.words],
        "probability": [f"{math.exp(log_prob):.1%}" for log_prob in result.word_log_probs],
        "looks most at": list(map(peak, result.distribution)),
    }
    if result.posterior is not None:
        columns["posterior's peak"] = list(map(peak, result.posterior))
    columns["likeliest there"] = [
        ", ".join(f"{name} {chance:.0%}" for name, chance in pairs[:3])
        for pairs in result.alternatives
    ]
    say(Table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)]).text())
    say(f"\nLog-probability {result.log_prob:.2f}, confidence {result.confidence:.2f}")


def peak(weights: Any) -> str:
    """Says where the largest weight of a map (rows, columns) is."""
    row, column = divmod(int(weights.argmax()), weights.shape[1])
    return f"row {row + 1}, column {column + 1} ({weights.max():.0%})"


COLUMNS = ("image", "caption", "confidence", "unfamiliar", "repeats", "error", "cut")
CUT_MARK = " [cut off]"


def record(
    photo: Path, result: "Caption | CaptioningError", top: bool = False, details: bool = False
) -> dict[str, Any]:
    """One photograph's result as a dictionary, from which the JSON, CSV and text are made."""
    if isinstance(result, CaptioningError):
        return {"image": str(photo), "error": str(result)}
    line: dict[str, Any] = {"image": str(photo), "caption": result.text}
    line["sentence"] = result.sentence
    line |= {name: getattr(result, name) for name in ("confidence", "unfamiliar", "repeats", "cut")}
    if top:
        line["top"] = [
            {"caption": c.text, "log_prob": c.log_prob, "score": c.score, "cut": c.cut}
            for c in result.top
        ]
    return line | result.details() if details else line


def start_csv() -> None:
    """Prints the header, and switches the output to UTF-8 whatever the system's encoding is."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    print(",".join(COLUMNS))


def as_csv(line: dict[str, Any]) -> str:
    def field(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.3f}"
        return json.dumps(value) if isinstance(value, bool) else value or ""

    return csv_line([field(line.get(name)) for name in COLUMNS])


def as_text(line: dict[str, Any]) -> str:
    """A `record` for the terminal: the caption, and below it the --top captions, if any."""

    def marked(entry: dict[str, Any]) -> str:
        return entry["caption"] + (CUT_MARK if entry["cut"] else "")

    ranked = (f"  {entry['score']:7.2f}  {marked(entry)}" for entry in line.get("top", ()))
    return "\n".join([f"{line['image']}: {marked(line)}", *ranked])


def warnings(result: "Caption") -> str:
    """The caption's confidence, and any reasons to distrust it, as one line."""
    notes = [f"  confidence {result.confidence:.2f}"]
    if result.unfamiliar:
        notes.append("Warning: this picture is unlike those that the model was trained on")
    if result.repeats:
        notes.append("Warning: the caption repeats itself; --no-repeat 3 forbids that")
    if result.cut:
        notes.append("Warning: the caption was cut off at the model's --max-words")
    return ". ".join(notes)


MARK = "show-attend-tell"  # the PNG text field that says which model and photograph were drawn


class OverlayFiles:
    """Writes the files of `--overlay`. It replaces only those of the same model and photograph."""

    def __init__(self, folder: Path, flags: CaptionFlags) -> None:
        from captioning.runs import models

        self.folder, self.flags, model = folder, flags, flags.model
        self.written: list[Path] = []
        self._label = files.fit_name(models.labels([model])[0])[:20]
        self._model = hashlib.sha256(bytes(models.model_file(model).resolve())).hexdigest()[:16]
        self._numbers: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))

    def draw(self, photo: Path, result: "Caption") -> None:
        mark = f"{self._model} {files.content_hash(photo)}"
        path = self._free(f"{files.fit_name(photo.stem)}-{self.flags.map}", mark)
        drawing = result.drawing(self.flags.map, self.flags.style)
        text = PngInfo()
        text.add_text(MARK, mark)
        overlays.save_picture(path, overlays.figure(drawing, 6), pnginfo=text)
        if self.flags.gif:
            overlays.save_gif(path.with_suffix(".gif"), drawing)
        self.written.append(path)

    def _free(self, name: str, mark: str) -> Path:
        """Returns a path that is unused, or holds an earlier overlay with the same `mark`.

        Photographs of one name, such as a/1.jpg and b/1.jpg, get numbers. If another model has
        drawn here, this model's name is added.
        """
        first = _mark_of(self.folder / f"{name}.png")
        if first and not first.startswith(self._model):
            name += f"-{self._label}"
        while True:
            number = next(self._numbers[name.casefold()])  # a disk may ignore case
            path = self.folder / (f"{name}.png" if number == 1 else f"{name}-{number}.png")
            if _mark_of(path) == mark or not (path.exists() or path.with_suffix(".gif").exists()):
                return path


def _mark_of(path: Path) -> str | None:
    try:
        with Image.open(path) as picture:
            return picture.info.get(MARK)
    except OSError:
        return None
