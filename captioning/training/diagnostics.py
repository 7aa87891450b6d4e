"""The validation loss and the gradient's variance, which are measured once an epoch."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch

from captioning.data.screening import Photo
from captioning.encoders.cache import FeatureCache
from captioning.inference.captioner import Captioner
from captioning.model.attention.readouts import find_readout
from captioning.model.teacher_forcing import pad
from captioning.system.devices import in_eval_mode, seeded, without_tf32
from captioning.system.process import in_chunks
from captioning.training.batches import Batch
from captioning.training.objective import Objective

LOSS_IMAGES = 256
IMAGES, DRAWS = 8, 4  # for the gradient's variance, which then costs about one training step


def validation_loss(model: Captioner, photos: Sequence[Photo], cache: FeatureCache) -> float:
    """The negative log-likelihood per token on the first images, under the model's read-out."""
    settings, vocabulary, device = model.settings, model.vocabulary, model.encoder.device
    total = tokens = 0.0
    with model.running(), seeded(settings.seed, device):
        for chunk in in_chunks(photos[:LOSS_IMAGES], settings.batch_size):
            texts = (photo.example.captions[: settings.captions_per_image] for photo in chunk)
            captions = [
                [vocabulary.encode(vocabulary.split(text), settings.max_words) for text in image]
                for image in texts
            ]
            features = torch.from_numpy(cache.read([photo.key for photo in chunk])).to(device)
            trace = model.decoder(features, pad(captions), find_readout(settings.readout))
            total, tokens = total - trace.log_prob.sum().item(), tokens + trace.mask.sum().item()
    return total / tokens


def gradient_variance(objective: Objective, batch: Batch, draws: int = DRAWS) -> float:
    """The variance of the gradient of the loss per token, summed over the decoder's parameters.

    Dropout is off and every pass samples its cells, so the variance is the estimator's alone.
    """
    settings, device = objective.settings, batch.features.device
    always_sampling = replace(settings, anneal=0, expected_share=0, loss=())
    sampling = Objective(objective.decoder, always_sampling)
    parameters = [x for x in objective.decoder.parameters() if x.requires_grad]
    gradients = []
    with in_eval_mode(sampling), seeded(settings.seed, device):
        for _ in range(draws):
            sampling.estimator = copy.deepcopy(objective.estimator)  # a pass may move its baseline
            loss = sampling(batch).total / batch.token_count
            with without_tf32():
                parts = torch.autograd.grad(loss, parameters, materialize_grads=True)
            gradients.append(torch.cat([part.flatten() for part in parts]))
    return torch.stack(gradients).var(0).sum().item()
