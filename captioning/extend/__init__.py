"""What a plug-in's author imports. docs/extending.md shows how each is used."""

from captioning.attention.readouts import Pick, Readout
from captioning.attention.scores import Score, Sizes
from captioning.attention.windows import Window
from captioning.extend.checks import check
from captioning.model.encoders.backbone import Backbone
from captioning.training.estimators.base import Estimate, Estimator
from captioning.training.estimators.paths import Reinforce

__all__ = [
    "Backbone",
    "Estimate",
    "Estimator",
    "Pick",
    "Readout",
    "Reinforce",
    "Score",
    "Sizes",
    "Window",
    "check",
]
