"""`captioning export`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from captioning.cli.flags import parse
from captioning.system.console import quoted, say
from captioning.system.errors import CaptioningError


@dataclass(frozen=True)
class ExportFlags:
    """Write a model and its card into a folder, ready for the Hugging Face Hub."""

    run: Positional[str]
    """A run folder, a model file, demo-soft, demo-hard or hf://owner/name."""
    folder: Positional[Path]
    """The folder to write. It will hold no path of this machine."""
    onnx: bool = False
    """Add the model in ONNX, and a caption.py that needs only onnxruntime, numpy and Pillow."""
    int8: bool = False
    """With --onnx, store matrices in 8 bits: a quarter of the size, and nearly the same scores."""
    credit: str | None = None
    """Who made the data, and its terms; else the --credit that the model was trained with."""
    trust: bool = False
    """With --onnx, import the plug-ins that the model names, which runs their code."""
    encoder_weights: str | None = None
    """With --onnx, where the encoder's weights file is now, if it was a local one."""


def run_export(arguments: Sequence[str]) -> None:
    flags = parse(ExportFlags, "export", arguments)
    if flags.int8 and not flags.onnx:
        raise CaptioningError("--int8 is for the ONNX files. Give --onnx too.")
    from captioning.runs import export

    export.refuse_overwriting(flags.folder, {})  # before the slow part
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
