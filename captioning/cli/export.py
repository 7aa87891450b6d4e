"""The `captioning export` command, which prepares a model for sharing."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from captioning.cli.flags import parse
from captioning.system.console import quoted, say
from captioning.system.errors import CaptioningError


@dataclass(frozen=True)
class ExportFlags:
    """Write a model and its model card into a folder, ready for the Hugging Face Hub."""

    run: Positional[str]
    """The model: a run folder, a model file, demo-soft, demo-hard, demo-best or hf://owner/name."""
    folder: Positional[Path]
    """The folder to write. Paths on this machine are left out of its files."""
    onnx: bool = False
    """Also write the model in ONNX, with a script that runs it without torch (caption.py)."""
    int8: bool = False
    """With --onnx, quantise weights to 8 bits: a quarter of the size, nearly the same scores."""
    credit: str | None = None
    """Who made the training data, and its terms of use. By default, the run's own --credit."""
    trust: bool = False
    """With --onnx, allow the model's plug-ins to be imported. This runs their code."""
    encoder_weights: str | None = None
    """With --onnx, the new path of the encoder's weights, if they were a local file that moved."""


def run_export(arguments: Sequence[str]) -> None:
    flags = parse(ExportFlags, "export", arguments)
    if flags.int8 and not flags.onnx:
        raise CaptioningError("--int8 applies only to the ONNX files. Give --onnx too.")
    from captioning.runs import export

    export.refuse_overwriting(flags.folder, {})  # fail now, not after the slow ONNX export
    onnx = _onnx_files(flags) if flags.onnx else {}
    origins = export.export(flags.run, flags.folder, flags.credit, onnx, flags.int8)
    size = sum(map(len, onnx.values())) / 1e6
    say(f"Model and card: {flags.folder}")
    if onnx:
        say(f"ONNX, {size:.0f} MB: python {quoted(flags.folder / 'caption.py')} PHOTO")
    upload = f"hf upload OWNER/NAME {quoted(flags.folder)}"
    if all(origin["credit"] for origin in origins):
        say(f"Next: {upload}")
    else:
        say(f"Next: add the data's credit and terms to {flags.folder / export.CARD}, and then")
        say(f"      {upload}")


def _onnx_files(flags: ExportFlags) -> dict[str, bytes]:
    from captioning.inference import onnx_export
    from captioning.inference.captioner import load

    onnx_export.require_extra()
    weights, trust = flags.encoder_weights, flags.trust
    model = load(flags.run, device="cpu", precision="fp32", encoder_weights=weights, trust=trust)
    return onnx_export.onnx_files(model, flags.int8)
