"""Show, Attend and Tell: train, compare and see attention in image captioning.

The names in `__all__` are the public interface. They are imported on first use, so that
`captioning --help` does not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from captioning.comparison.report import report
    from captioning.config.options import Config
    from captioning.evaluation.faithfulness import faithfulness
    from captioning.evaluation.scoring import score
    from captioning.evaluation.splits import evaluate
    from captioning.inference.caption import Caption
    from captioning.inference.captioner import Captioner, load
    from captioning.system.errors import CaptioningError
    from captioning.training.pipeline import resume, train

__version__ = "0.6.0"
__all__ = [
    "Caption",
    "Captioner",
    "CaptioningError",
    "Config",
    "evaluate",
    "faithfulness",
    "load",
    "report",
    "resume",
    "score",
    "train",
]

_HOMES = {
    "Caption": "inference.caption",
    "Captioner": "inference.captioner",
    "CaptioningError": "system.errors",
    "Config": "config.options",
    "evaluate": "evaluation.splits",
    "faithfulness": "evaluation.faithfulness",
    "load": "inference.captioner",
    "report": "comparison.report",
    "resume": "training.pipeline",
    "score": "evaluation.scoring",
    "train": "training.pipeline",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'captioning' has no attribute {name!r}")
    return getattr(importlib.import_module(f"captioning.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
