"""What a plug-in's author imports. docs/extending.md shows how each is used."""

from captioning.encoders.backbone import Backbone
from captioning.model.attention.readouts import Pick, Readout
from captioning.model.attention.scores import Score, Sizes
from captioning.model.attention.windows import Window
from captioning.model.decoder import AttentionOutput, Decoder, Memory
from captioning.model.votes import Votes
from captioning.model.xu import Xu
from captioning.training.checks import check
from captioning.training.estimators import Estimate, Estimator, Reinforce

__all__ = [
    "AttentionOutput",
    "Backbone",
    "Decoder",
    "Estimate",
    "Estimator",
    "Memory",
    "Pick",
    "Readout",
    "Reinforce",
    "Score",
    "Sizes",
    "Votes",
    "Window",
    "Xu",
    "check",
]
