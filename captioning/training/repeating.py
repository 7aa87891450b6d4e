"""`--config`: taking the settings of an earlier run, so that it can be repeated or varied."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch

from captioning.config.options import Config
from captioning.config.settings import DEFAULTS, EXTENSION, OPERATIONAL, Settings, Source
from captioning.runs import models
from captioning.runs.folder import Run
from captioning.runs.formats import parse_settings, read_record
from captioning.system import files, plugins
from captioning.system.errors import CaptioningError

# Consent to upload photographs is given by a flag, and never by a file.
NEVER_TAKEN = ("out", "wandb_images")
ABOUT_THE_DATA = {*vars(Source()), "credit"} - {"cache", "keep_copies", "more_data"}


class Original(NamedTuple):
    """The run that --config names."""

    settings: Settings
    provenance: dict[str, Any]
    run: Run


def read_original(config: Config) -> Original:
    """Reads the file of --config, or the config.json in that folder."""
    path = Path(str(config.config)).expanduser()
    file = Run.open(path).config_file if path.is_dir() else path
    record = read_record(file)
    if "provenance" not in record:
        raise CaptioningError(f"{file} is not a run's config.json. Give RUN/config.json.")
    settings = parse_settings(record, file)
    for name, default in DEFAULTS.items():  # the file may have been edited by hand
        if default is not None and getattr(settings, name) is None:
            raise CaptioningError(f"{file} has null for {name}. Give it a value there.")
    return Original(settings, record["provenance"], Run(file.parent))


def changed_settings(config: Config, original: Settings) -> set[str]:
    """The settings that affect the result, and that the user's flags or preset now change."""
    asked = config.preset_settings | config.typed
    return {k for k, x in asked.items() if k not in OPERATIONAL and x != getattr(original, k)}


def inherited_settings(config: Config) -> dict[str, Any]:
    """The original's settings, less those that the user's flags have made meaningless."""
    original = read_original(config)
    settings, changed = asdict(original.settings), changed_settings(config, original.settings)
    plugins.require_trust(config.config, original.settings.training_parts, config.trust)
    dropped = set(NEVER_TAKEN)
    if "data" in changed:
        dropped |= ABOUT_THE_DATA
    if "encoder" in changed:
        dropped.add("encoder_weights")
    if changed & {"epochs", "batch_size", "train_images", "data", "more_data", "reward"}:
        dropped |= set(EXTENSION)  # they count the original's steps
    if original.run.start_file.is_file() and not _same_model(original):
        settings["init"] = str(original.run.start_file.absolute())
    return {name: value for name, value in settings.items() if name not in dropped}


def _same_model(original: Original) -> bool:
    """Whether the model that a fine-tuned run started from is still where it was, unchanged."""
    init = str(original.settings.init)
    if not models.is_path(init) and init not in models.DEMOS:  # it would have to be fetched
        return False
    file = models.model_file(init)
    return file.is_file() and files.content_hash(file) == files.content_hash(
        original.run.start_file
    )


@contextmanager
def original_threads(config: Config) -> Iterator[None]:
    """Repeats a run on as many threads as it had, since the order of sums depends on them."""
    before = threads = torch.get_num_threads()
    if config.config:
        original = read_original(config)
        exact = not changed_settings(config, original.settings) - {"init"}
        if exact and original.provenance["threads"] <= (os.cpu_count() or 1):
            threads = original.provenance["threads"]
    if threads == before:
        yield
        return
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
