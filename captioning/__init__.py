"""Show, Attend and Tell: train, compare and see attention in image captioning.

The names in `__all__` are the public interface. They are imported on first use, so that
`captioning --help` does not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from captioning.comparison.report import report as report
    from captioning.config.options import Config as Config
    from captioning.evaluation.faithfulness import faithfulness as faithfulness
    from captioning.evaluation.scoring import score as score
    from captioning.evaluation.splits import evaluate as evaluate
    from captioning.inference.caption import Caption as Caption
    from captioning.inference.captioner import Captioner as Captioner
    from captioning.inference.captioner import load as load
    from captioning.system.errors import CaptioningError as CaptioningError
    from captioning.training.pipeline import resume as resume
    from captioning.training.pipeline import train as train
    from captioning.training.preparation import Setup as Setup
    from captioning.training.preparation import prepare as prepare

__version__ = "0.7.0"
_HOMES = {
    "Caption": "inference.caption",
    "Captioner": "inference.captioner",
    "CaptioningError": "system.errors",
    "Config": "config.options",
    "Setup": "training.preparation",
    "evaluate": "evaluation.splits",
    "faithfulness": "evaluation.faithfulness",
    "load": "inference.captioner",
    "prepare": "training.preparation",
    "report": "comparison.report",
    "resume": "training.pipeline",
    "score": "evaluation.scoring",
    "train": "training.pipeline",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'captioning' has no attribute {name!r}")
    return getattr(importlib.import_module(f"captioning.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
