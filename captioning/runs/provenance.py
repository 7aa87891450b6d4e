"""What a run was made from, and by what."""

import hashlib
import json
import platform
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from captioning import __version__, distributed


def provenance(records: Iterable[object], encoder: str, device: torch.device) -> dict[str, Any]:
    """`records` are the data, in any form that JSON takes. `encoder` is its identity."""
    digest = hashlib.sha256()
    for record in records:
        digest.update(json.dumps(record).encode())
    return {
        "data": digest.hexdigest()[:16],
        "encoder": encoder,
        "commit": _commit(),
        "versions": {
            "python": platform.python_version(),
            "torch": torch.__version__,
            "captioning": __version__,
        },
        "device": str(device),
        "threads": torch.get_num_threads(),
        "processes": distributed.size(),
    }


def _commit() -> str | None:
    """Of this package's own checkout, if it runs from one."""
    git = ["git", "--git-dir", str(Path(__file__).parents[2] / ".git"), "rev-parse", "HEAD"]
    try:
        return subprocess.run(git, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
