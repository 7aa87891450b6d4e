"""What a plug-in's author imports. docs/extending.md shows how each is used."""

from captioning.encoders.backbone import Backbone
from captioning.model.attention.readouts import Expected, Pick, Readout, Sample
from captioning.model.attention.scores import Score, Sizes
from captioning.model.attention.windows import Window
from captioning.model.decoder import AttentionOutput, Decoder, Memory
from captioning.model.teacher_forcing import Trace
from captioning.model.votes import Votes
from captioning.model.xu import Xu
from captioning.training.batches import Batch
from captioning.training.checks import check
from captioning.training.estimators import Estimate, Estimator, Forcing, Reinforce
from captioning.training.loss_terms import LossTerm

__all__ = [
    "AttentionOutput",
    "Backbone",
    "Batch",
    "Decoder",
    "Estimate",
    "Estimator",
    "Expected",
    "Forcing",
    "LossTerm",
    "Memory",
    "Pick",
    "Readout",
    "Reinforce",
    "Sample",
    "Score",
    "Sizes",
    "Trace",
    "Votes",
    "Window",
    "Xu",
    "check",
]
