"""Models and data sets on the Hugging Face Hub: hf://owner/name and hf://datasets/owner/name."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

from captioning.system.errors import CaptioningError

# As in the Hub's own addresses, only these two kinds of revision may have unquoted slashes.
_REVISION = r"refs/convert/\w+|refs/pr/\d+|[\w.%-]+"
_ADDRESS = re.compile(rf"hf://(datasets/)?([\w.-]+/[\w.-]+)(?:@({_REVISION}))?(?:/(.*))?")


def is_address(name: str) -> bool:
    return name.startswith("hf://")


def fetch_file(address: str, name: str) -> Path:
    """One file of a model."""
    import huggingface_hub

    if not (match := _ADDRESS.fullmatch(address)) or match[1] or match[4]:
        raise CaptioningError(
            f"{address} names no model. Give hf://owner/name, with any @revision."
        )
    with _fetching(address):
        return Path(huggingface_hub.hf_hub_download(match[2], name, revision=_revision(match)))


def fetch_dataset(address: str) -> Path:
    """A whole data set, or the folder, file or glob in it that the address ends with."""
    import huggingface_hub

    if not (match := _ADDRESS.fullmatch(address)) or not match[1] or ".." in (match[4] or ""):
        raise CaptioningError(
            f"{address} names no data set. Give hf://datasets/owner/name, with any @revision "
            "or /folder."
        )
    part = (match[4] or "").strip("/")
    with _fetching(address):
        folder = huggingface_hub.snapshot_download(
            match[2],
            repo_type="dataset",
            revision=_revision(match),
            allow_patterns=[part, f"{part}/*", part.replace("**/", "*")] if part else None,
        )
    return Path(folder, part)


def _revision(address: re.Match[str]) -> str | None:
    return unquote(address[3]) if address[3] else None


def cause_of(error: Exception) -> str:
    """All its lines, since a gated repository's reason is not on the first."""
    return " ".join(str(error).split())[:600]


@contextmanager
def _fetching(address: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub passes on the errors of whichever HTTP client it uses
        raise CaptioningError(
            f"{address} could not be fetched ({cause_of(error)}). Check the name and the "
            "connection. A private or gated one needs a token in HF_TOKEN."
        ) from error
