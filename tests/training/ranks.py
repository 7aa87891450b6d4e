"""Run under torchrun by test_distributed.py, which also calls `gradients` in a lone process."""

import json
import sys
from pathlib import Path
from unittest import mock

import torch

import captioning
from captioning.data.vocabulary import PAD
from captioning.evaluation import decoding
from captioning.model import votes
from captioning.model.attention import readouts
from captioning.system import distributed
from captioning.training.batches import Batch
from captioning.training.loop import across_ranks, backpropagate
from captioning.training.objective import Objective
from tests.support import small_batch, small_model

TERMS = ["tests.extend.parts:Probe", "tests.extend.parts:Peaked(weight=0.5)"]


def same_cells(log_alpha, count):
    """A stand-in for sampling that does not depend on the rank, and differs between draws."""
    draws = torch.arange(count) if count != 1 else torch.arange(log_alpha.shape[1])[:, None]
    return (log_alpha.argmax(-1, keepdim=True) + draws) % log_alpha.shape[-1]


def gradients():
    """After two steps on three images, which two ranks split unevenly."""
    found = {}
    for name, attention, settings in (
        ("soft", "soft", {"doubly_stochastic": 1.0}),
        ("none", "none", {}),
        ("paper", "hard", {"decoder": "xu", "estimator": "paper", "expected_share": 0.0}),
        ("leave-one-out", "hard", {"decoder": "xu"}),
        ("vimco", "hard", {"samples": 3}),
        ("learned", "hard", {"estimator": "learned-baseline", "loss": TERMS, "samples": 2}),
        ("soft step", "hard", {"estimator": "learned-baseline", "expected_share": 1.0}),
        ("terms", "soft", {"loss": TERMS}),
    ):
        torch.manual_seed(0)
        config, decoder = small_model(attention, **settings)
        objective = Objective(decoder, config).double()
        module, (features, tokens) = across_ranks(objective), small_batch()
        batch = Batch(distributed.share(features), distributed.share(tokens), (tokens != PAD).sum())
        with (
            mock.patch.object(readouts, "draw", same_cells),
            mock.patch.multiple(votes, draw=same_cells, draw_shared=same_cells),
        ):
            for _ in range(2):
                backpropagate(module, batch, 1.0, clip=1e9)
        found[name] = {key: p.grad for key, p in objective.named_parameters()} | dict(
            objective.named_buffers()
        )
    return found


if __name__ == "__main__":
    folder, settings = Path(sys.argv[1]), json.loads(sys.argv[2])
    with distributed.process_group(torch.device("cpu")):
        torch.save(gradients(), folder / f"rank{distributed.rank()}.pt")
        decoding.SEARCH_ROWS = 9  # so that seven images make three batches
        captioning.train(captioning.Config("hard", **settings | {"epochs": 1}, loss=TERMS))
        captioning.resume(settings["out"], epochs=2, trust=True)
        rewarded = {"init": settings["out"], "out": folder / "rewarded", "estimator": "vimco"}
        captioning.train(
            captioning.Config("hard", **settings | rewarded, reward="cider", reward_epochs=1)
        )
