"""Gradient variance against cost, for each estimator, at an early and a late checkpoint.

Variance is the trace of the gradient's covariance over the score's parameters, on one checkpoint
and one batch, with dropout off, so that the sampled cells are the only noise. Every estimator
has weight 1, no entropy term and no steps on the expected context.
"""

import copy
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import tyro

from captioning import Captioner, CaptioningError, load
from captioning.cli import guarded
from captioning.config.settings import Settings
from captioning.data.screening import usable_photos
from captioning.data.sources import load_dataset
from captioning.encoders.cache import FeatureCache
from captioning.runs.folder import Run
from captioning.runs.naming import data_name
from captioning.system import files
from captioning.system.console import progress
from captioning.training.batches import Batch, Batches
from captioning.training.estimators import find_estimator
from captioning.training.objective import Objective
from captioning.viz import plots
from captioning.viz.tables import Table

VARIANTS: dict[str, dict[str, Any]] = {
    "reinforce": {"estimator": "reinforce", "samples": 1},
    "paper": {"estimator": "paper", "samples": 1},
    "leave-one-out": {"estimator": "leave-one-out", "samples": 2},
    "soft-baseline": {"estimator": "soft-baseline", "samples": 1},
    "gumbel": {"estimator": "gumbel", "samples": 1},
    "vimco, K = 2": {"estimator": "vimco", "samples": 2},
    "vimco, K = 16": {"estimator": "vimco", "samples": 16},
    "exact": {"estimator": "exact", "samples": 1},
}
BARE: dict[str, Any] = {
    "reinforce_weight": 1.0,
    "entropy_weight": 0.0,
    "expected_share": 0.0,
    "anneal": 0.0,
    "shared_draws": False,
}


@dataclass(frozen=True)
class Flags:
    """Measure each estimator's gradient variance on two runs of one data set."""

    early: tyro.conf.Positional[Path]
    """A hard run of one epoch."""
    late: tyro.conf.Positional[Path]
    """A finished hard run."""
    draws: int = 20
    """Gradients drawn for each estimator."""
    out: Path = Path("runs/variance.json")
    """The numbers. The plot goes beside them."""


def first_batch(model: Captioner, config: Settings) -> Batch:
    cache = FeatureCache(files.cache_folder(config.cache), model.encoder)
    photos = usable_photos(load_dataset(config, config.train_images), ["train"], config)[
        : config.batch_size
    ]
    cache.fill({photo.key: photo.path for photo in photos})
    return next(
        Batches(photos, cache, model.vocabulary, config, model.encoder.device).rest_of_epoch(0)
    )


def measure(
    model: Captioner, batch: Batch, settings: dict[str, Any], draws: int
) -> dict[str, float]:
    config = replace(model.settings, attention="hard", **BARE | settings)
    decoder = copy.deepcopy(model.decoder).requires_grad_(False)
    parameters = list(decoder.score.requires_grad_().parameters())
    objective = Objective(decoder, config).eval().to(batch.features.device)
    torch.manual_seed(0)
    if config.estimator == "paper":  # let its average settle on this very batch, which flatters it
        with torch.no_grad():
            for _ in range(50):
                objective(batch)
    gradients, entropy = [], 0.0
    for _ in range(draws):
        loss = objective(batch)
        parts = torch.autograd.grad(loss.total / batch.token_count, parameters)
        gradients.append(torch.cat([part.flatten() for part in parts]))
        entropy += loss.sums["entropy"].item() / batch.token_count / draws
    passes = settings["samples"] + (config.estimator == "soft-baseline")
    if find_estimator(config.estimator).needs_votes:
        passes = 1
    return {
        "passes": passes,
        "variance": torch.stack(gradients).double().var(0).sum().item(),
        "entropy": entropy,
    }


def table(results: dict[str, Any]) -> Table:
    """Averaging n passes divides the variance by n, so variance x passes compares at equal cost."""
    header, stages = ["estimator", "passes"], results["checkpoints"]
    for stage, found in stages.items():
        header += [
            f"{stage} variance (entropy {found['paper']['entropy']:.2f})",
            "over the paper's, at equal passes",
        ]
    rows = []
    for name in VARIANTS:
        rows.append([name, str(stages["late"][name]["passes"])])
        for found in stages.values():
            ratio = found[name]["variance"] * found[name]["passes"] / found["paper"]["variance"]
            rows[-1] += [f"{found[name]['variance']:.2g}", f"{ratio:.2g}"]
    return Table(header, rows)


def plot(results: dict[str, Any], path: Path) -> None:
    figure, axes = plots.panels(2, width=8, height=3.2)
    palette = plots.colours(name for name in VARIANTS if name != "exact")  # which has none to draw
    for panel, (stage, found) in zip(axes, results["checkpoints"].items(), strict=True):
        for name in palette:
            passes, variance = found[name]["passes"], found[name]["variance"]
            panel.plot([passes, 8], [variance, variance * passes / 8], ":", color=palette[name])
            panel.plot(passes, variance, "o", color=palette[name])
        title = f"{stage}: entropy {found['paper']['entropy']:.2f} nats"
        panel.set(xscale="log", yscale="log", title=title, xlabel="decoder passes per caption")
        panel.set_xticks([1, 2, 4, 8], list("1248"))
        panel.minorticks_off()
    axes[0].set_ylabel("gradient variance")
    plots.legend(figure, {name: {"color": colour} for name, colour in palette.items()})
    plots.save_plot(figure, path)


def main() -> None:
    flags = tyro.cli(Flags)
    config = Run.open(flags.late).settings()
    if config.decoder != "votes":
        raise CaptioningError(f"{flags.late} has the xu decoder. Give runs of --decoder votes.")
    results: dict[str, Any] = {
        "data": data_name(config.data),
        "draws": flags.draws,
        "checkpoints": {},
    }
    for stage, folder in (("early", flags.early), ("late", flags.late)):
        model = load(folder)
        batch = first_batch(model, config)
        results["checkpoints"][stage] = {
            name: measure(model, batch, VARIANTS[name], flags.draws)
            for name in progress(VARIANTS, stage, "estimator")
        }
    files.write_json(flags.out, results)
    plot(results, flags.out.with_suffix(".png"))
    print(table(results).text())


if __name__ == "__main__":
    sys.exit(guarded(main))
