"""Models and data sets on the Hugging Face Hub: hf://owner/name and hf://datasets/owner/name."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub

from captioning.system.errors import CaptioningError, one_line


def is_address(name: str) -> bool:
    return name.startswith("hf://")


def fetch_file(address: str, name: str) -> Path:
    """Downloads one file of a model, unless it is cached, and returns its path."""
    with _fetching(address, "hf://owner/name, optionally with @revision"):
        uri = huggingface_hub.parse_hf_uri(address.rstrip("/"))
        if uri.type != "model" or uri.path_in_repo:
            raise ValueError("it names no model")
        return Path(huggingface_hub.hf_hub_download(uri.id, name, revision=uri.revision))


def fetch_dataset(address: str) -> Path:
    """Downloads a data set, or only the folder, file or glob that the address ends with."""
    with _fetching(address, "hf://datasets/owner/name, optionally with @revision or /folder"):
        uri = huggingface_hub.parse_hf_uri(address.rstrip("/"))
        part = uri.path_in_repo
        if uri.type != "dataset" or ".." in part:
            raise ValueError("it names no data set")
        patterns = [part, f"{part}/*", part.replace("**/", "*")] if part else None
        folder = huggingface_hub.snapshot_download(
            uri.id, repo_type="dataset", revision=uri.revision, allow_patterns=patterns
        )
    return Path(folder, part)


@contextmanager
def _fetching(address: str, form: str) -> Iterator[None]:
    """Turns any failure into a CaptioningError, which shows the `form` of a valid address."""
    try:
        yield
    except Exception as error:  # the hub passes on the errors of whichever HTTP client it uses
        raise CaptioningError(
            f"{address} could not be fetched ({one_line(error)}). Check the connection, and that "
            f"the address has the form {form}. A private or gated repository needs a token in "
            "HF_TOKEN."
        ) from error
