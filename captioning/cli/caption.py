import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from tyro.conf import Positional

from captioning.cli.flags import ModelFlags, parse
from captioning.errors import CaptioningError

if TYPE_CHECKING:
    from captioning.result import Caption


@dataclass(frozen=True, kw_only=True)
class Flags(ModelFlags):
    """Caption photographs. A bad file is named and passed over, and the exit code is then 1."""

    photos: Positional[list[Path]]
    """Photographs, or folders of them."""
    overlay: Path | None = None
    """Draw each photograph's attention into this folder."""
    map: Literal["attention", "posterior"] = "attention"
    """Draw where it looked before each word, or, under votes, which cells the word came from."""
    gif: bool = True
    """With --overlay, draw an animation too."""
    top: int | None = None
    """List this many captions, the best first, with their log-probabilities."""
    no_repeat: int | None = None
    """Let no phrase of this many words come twice in a caption."""
    csv: bool = False
    """Print a table alone, with a row for each photograph."""


def main(arguments: Sequence[str]) -> int:
    flags = parse(Flags, "caption", arguments)
    if flags.json and flags.csv:
        raise CaptioningError("--json and --csv each take the whole output. Give one of them.")
    photos = _expand(flags.photos)
    from captioning.captioner import load
    from captioning.cli import caption_output as output
    from captioning.console import progress

    model = load(
        flags.model,
        device=flags.device,
        encoder_weights=flags.encoder_weights,
        precision=flags.precision,
        trust=flags.trust,
    )
    top = 1 if flags.top is None else flags.top
    results = model.caption_many(
        photos, beam=flags.beam, readout=flags.readout, top=top, no_repeat=flags.no_repeat
    )
    failed, names = 0, set[str]()
    if flags.csv:
        print(",".join(output.COLUMNS))
    with progress(results, "Captioning", "image", total=len(photos)) as bar:
        for photo, result in zip(photos, bar, strict=True):
            if sys.stderr.isatty():
                bar.clear()  # it is drawn again below the result
            line = output.record(photo, result, top=bool(flags.top))
            if flags.json or flags.csv:
                print(json.dumps(line) if flags.json else output.as_csv(line))
            if isinstance(result, CaptioningError):
                failed += 1
                print(f"Error: {result}", file=sys.stderr)
                continue
            if not (flags.json or flags.csv):
                print(output.as_text(line))
                print(output.doubts(result), file=sys.stderr)
            if flags.overlay:
                name = _unused(f"{photo.stem[:100]}-{flags.map}", names)
                _draw(result, flags.overlay, name, flags)
    if flags.overlay and names:
        print(f"Overlays: {flags.overlay}", file=sys.stderr)
    return int(failed > 0)


def _expand(paths: Sequence[Path]) -> list[Path]:
    from captioning.data.images import find_images

    if not paths:
        raise CaptioningError("Give a photograph or a folder after the model.")
    photos = []
    for path in paths:
        if not (found := list(find_images(path)) if path.is_dir() else [path]):
            raise CaptioningError(f"{path} holds no photographs. Check the path.")
        photos += found
    return photos


def _unused(name: str, taken: set[str]) -> str:
    """a/1.jpg and b/1.jpg each get an overlay, also where the disk ignores case."""
    candidate, number = name, 1
    while candidate.casefold() in taken:
        candidate = f"{name}-{(number := number + 1)}"
    taken.add(candidate.casefold())
    return candidate


def _draw(result: "Caption", folder: Path, name: str, flags: Flags) -> None:
    from captioning.viz import overlays

    overlays.save(folder / f"{name}.png", result.overlay(map=flags.map))
    if flags.gif:
        result.save_gif(folder / f"{name}.gif", map=flags.map)
