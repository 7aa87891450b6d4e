"""What `captioning caption` prints of each photograph: text, JSON or CSV."""

import io
import json
import sys
from pathlib import Path
from typing import Any

from captioning.errors import CaptioningError
from captioning.result import Caption
from captioning.viz.tables import csv_line

COLUMNS = ("image", "caption", "confidence", "unfamiliar", "repeats", "error")


def record(
    photo: Path, result: Caption | CaptioningError, top: bool = False, details: bool = False
) -> dict[str, Any]:
    if isinstance(result, CaptioningError):
        return {"image": str(photo), "error": str(result)}
    line: dict[str, Any] = {"image": str(photo), "caption": result.text}
    line |= {name: getattr(result, name) for name in ("confidence", "unfamiliar", "repeats")}
    if top:
        line["top"] = [
            {"caption": c.text, "log_prob": c.log_prob, "score": c.score} for c in result.top
        ]
    return line | result.details() if details else line


def start_csv() -> None:
    """In UTF-8, whatever the system's own encoding is."""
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
    ranked = (f"  {entry['score']:7.2f}  {entry['caption']}" for entry in line.get("top", ()))
    return "\n".join([f"{line['image']}: {line['caption']}", *ranked])


def doubts(result: Caption) -> str:
    notes = [f"  confidence {result.confidence:.2f}"]
    if result.unfamiliar:
        notes.append("Warning: this picture is unlike those that the model was trained on")
    if result.repeats:
        notes.append("Warning: the caption repeats itself; --no-repeat 3 forbids that")
    return ". ".join(notes)
