import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from captioning.cli.flags import ModelFlags, parse
from captioning.console import progress, say
from captioning.errors import CaptioningError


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
    """List this many captions with their scores, the best first. The beam is at least as wide."""
    no_repeat: int | None = None
    """Let no phrase of this many words come twice in a caption."""
    prefix: str | None = None
    """Start every caption with these words."""
    region: str | None = None
    """Let it see only left,top,right,bottom, as shares of the photograph: 0,0.5,0.5,1."""
    details: bool = False
    """With --json, add each word's probability, rivals and maps."""
    csv: bool = False
    """Print a table alone, with a row for each photograph."""


def main(arguments: Sequence[str]) -> int:
    flags = parse(Flags, "caption", arguments)
    if flags.json and flags.csv:
        raise CaptioningError("--json and --csv each take the whole output. Give one of them.")
    if flags.details and not flags.json:
        raise CaptioningError("--details adds to the JSON. Give --json too.")
    if not flags.photos:
        raise CaptioningError("Give a photograph or a folder after the model.")
    from captioning.data.images import photos_at

    photos = [photo for path in flags.photos for photo in photos_at(path)]
    from captioning.cli import caption_output as output
    from captioning.cli.caption_overlays import Overlays

    results = flags.open(flags.model).caption_many(
        photos,
        beam=flags.beam,
        readout=flags.readout,
        top=1 if flags.top is None else flags.top,
        no_repeat=flags.no_repeat,
        prefix=flags.prefix,
        region=flags.region,
    )
    overlays = Overlays(flags.overlay, flags.model, flags.map, flags.gif) if flags.overlay else None
    failed = False
    if flags.csv:
        output.start_csv()
    with progress(results, "Captioning", "image", total=len(photos)) as bar:
        for photo, result in zip(photos, bar, strict=True):
            if sys.stderr.isatty():
                bar.clear()  # it is drawn again below the result
            line = output.record(photo, result, bool(flags.top), flags.details)
            if flags.json or flags.csv:
                say(json.dumps(line) if flags.json else output.as_csv(line))
            if isinstance(result, CaptioningError):
                failed = True
                say(f"Error: {result}", aside=True)
                continue
            if not (flags.json or flags.csv):
                say(output.as_text(line))
                say(output.doubts(result), aside=True)
            if overlays:
                overlays.draw(photo, result)
    if overlays and (written := overlays.written):
        say(f"Overlays: {written[0] if len(written) == 1 else flags.overlay}", aside=True)
    return int(failed)
