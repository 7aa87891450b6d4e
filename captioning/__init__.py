"""Show, Attend and Tell: train, compare and see attention in image captioning.

The names in `__all__` are the public interface. They are imported on first use, so that
`captioning --help` does not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from captioning.captioner import Captioner, load
    from captioning.comparison.report import report
    from captioning.config import Config
    from captioning.errors import CaptioningError
    from captioning.evaluation.assessment import evaluate
    from captioning.evaluation.results import score
    from captioning.result import Caption
    from captioning.training.pipeline import resume, train

__version__ = "0.2.0"
__all__ = [
    "Caption",
    "Captioner",
    "CaptioningError",
    "Config",
    "evaluate",
    "load",
    "report",
    "resume",
    "score",
    "train",
]

_HOMES = {
    "Caption": "result",
    "Captioner": "captioner",
    "CaptioningError": "errors",
    "Config": "config",
    "evaluate": "evaluation.assessment",
    "load": "captioner",
    "report": "comparison.report",
    "resume": "training.pipeline",
    "score": "evaluation.results",
    "train": "training.pipeline",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'captioning' has no attribute {name!r}")
    return getattr(importlib.import_module(f"captioning.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
