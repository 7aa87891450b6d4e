"""What `--shared-draws` saves on a trained model, and what it adds to the gradient's variance.

python -m experiments.shared_draws demo-hard path/to/data
"""

import sys
from dataclasses import replace

import torch
import tyro

import captioning
from captioning.cli import guarded
from captioning.training.estimators import Forcing
from experiments.variance import first_batch, measure


def main(model: str, data: str, /, draws: int = 20) -> None:
    """On the first batch of `data`. Variances are over the score's parameters."""
    captioner = captioning.load(model)
    source = replace(captioner.settings, data=data, more_data=(), train_images=16)
    batch = first_batch(captioner, source)
    forcing = Forcing(captioner.decoder, batch.features, batch.tokens)
    for shared in (False, True):
        with torch.no_grad():
            table = forcing.cell_log_probs(16, shared)
        pairs = zip(table.drawn, table.mask, strict=True)
        cells = sum(len(drawn[mask].unique()) for drawn, mask in pairs) / len(table.mask)
        settings = {"estimator": "vimco", "samples": 16, "shared_draws": shared}
        variance = measure(captioner, batch, settings, draws)["variance"]
        print(f"shared {shared}: {cells:.0f} of {batch.features.shape[1]} cells, {variance=:.2g}")

    gradients = []
    for image in range(len(batch.tokens)):
        alone = Forcing(captioner.decoder, batch.features[[image]], batch.tokens[[image]])
        table = alone.cell_log_probs()
        exact = ((table.log_alpha + table.log_prob).logsumexp(-1) * table.mask).sum()
        parts = torch.autograd.grad(exact, list(captioner.decoder.score.parameters()))
        gradients.append(torch.cat([part.flatten() for part in parts]) / batch.token_count)
    variance = len(gradients) * torch.stack(gradients).var(0).sum().item()
    print(f"from the choice of a batch's images: {variance=:.2g}")


if __name__ == "__main__":
    sys.exit(guarded(lambda: tyro.cli(main)))
