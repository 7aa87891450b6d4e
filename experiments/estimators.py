"""How much does each way of lowering REINFORCE's variance help?

The script builds a ladder of estimators, in which each rung adds one technique to the rung before.
A model is trained with each rung on 2,000 images. The variance of the gradient and the cost of a
step are measured on one model and one batch for each decoder, so that only the estimator differs.
"""

import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any, Literal

import torch
import tyro
from torch import Tensor

from captioning import Config, load, prepare, train
from captioning.cli import guarded
from captioning.extend import Trace
from captioning.runs.folder import Run
from captioning.system import files
from captioning.training import diagnostics
from captioning.training.batches import Batch, Batches
from captioning.training.estimators import LearnedBaseline, MovingAverage
from captioning.training.loop import backpropagate
from captioning.training.preparation import Setup
from captioning.viz import plots
from experiments import conditions, trials
from experiments.trials import RESULTS, Row

IMAGES = 2000  # to train on
DRAWS = 20  # gradients, from which the variance is estimated
SETTLING = 40  # passes in which a moving-average baseline settles, before it is measured
BASELINE_LR = 0.01  # at which a learned baseline is fitted for an epoch, before it is measured
TIMED = 5  # steps, whose median time is reported
PICTURE = Path(__file__).parents[1] / "docs" / "images" / "estimators.png"
DecoderName = Literal["votes", "xu"]


@dataclass(frozen=True)
class Flags(trials.Flags):
    decoders: tuple[DecoderName, ...] = ("votes", "xu")
    """The decoders to measure: votes is our default, and xu is the paper's."""
    seeds: int = 1
    """How many runs to train for each rung. 0 measures only the variance and the cost."""


class MovingAverageToGo(MovingAverage):
    """The paper's moving-average baseline, with a reward of only the words that a cell affects."""

    uses = (*MovingAverage.uses, "discount")

    def reward_and_baseline(self, trace: Trace) -> tuple[Tensor, Tensor]:
        words = trace.mask.to(trace.log_prob.dtype)
        for_a_word = super().reward_and_baseline(trace)[1] / words.sum(-1, keepdim=True).clamp(1)
        return self.to_go(trace.log_prob), for_a_word * self.to_go(words)


def ladder(decoder: str) -> dict[str, Row]:
    """Returns each rung's settings.

    No rung has annealing, steps on the expected context, or a reward for entropy, so the estimator
    alone trains the attention.
    """
    unweighted = {"reinforce_weight": 1.0, "entropy_weight": 0.0, "expected_share": 0.0}
    to_go = {"discount": 0.0 if decoder == "votes" else 1.0}  # under votes, a cell affects one word
    rungs: dict[str, Row] = {
        "REINFORCE": {"estimator": "reinforce"},
        "+ moving average": {"estimator": "paper"} | unweighted,
        "+ reward to go": {"estimator": f"{__spec__.name}:MovingAverageToGo"} | unweighted | to_go,
        "+ learned baseline": {"estimator": "learned-baseline"} | to_go,
        "+ leave-one-out, 2 samples": {"estimator": "leave-one-out"} | to_go,
        "+ 4 samples": {"estimator": "leave-one-out", "samples": 4} | to_go,
    }
    if decoder == "votes":
        rungs |= {"VIMCO, 16 samples": {"estimator": "vimco"}, "exact sum": {"estimator": "exact"}}
    else:
        rungs["+ discount of 0.5"] = rungs["+ 4 samples"] | {"discount": 0.5}
    shared = {"attention": "hard", "decoder": decoder, "train_images": IMAGES, "anneal": 0.0}
    return {name: shared | rung for name, rung in rungs.items()}


def measure(decoder: str, stored: Row, flags: Flags) -> Row:
    """Returns the entry of estimators.json for `decoder`, unless it cannot join the `stored` ones.

    The file shares a table with estimators.jsonl, so the trials there must match as well.
    """
    earlier = [{**stored[name], "settings": _probe_settings(name)} for name in stored]
    earlier += trials.read("estimators", flags.results)
    shared = trials.shared_settings(flags.results / "estimators.json", earlier, flags)
    probe = Config(**_probe_settings(decoder) | shared, out=flags.out / decoder, device="cpu")
    train(probe)
    rungs = variance_and_cost(probe)
    return {"rungs": rungs, "conditions": conditions.of_run(Run(Path(probe.out)))}


def _probe_settings(decoder: str) -> Row:
    """Returns the settings of the model on which all of a decoder's rungs are measured."""
    return {
        "attention": "hard",
        "decoder": decoder,
        "train_images": IMAGES,
        "epochs": 1,
        "anneal": 0.0,
    }


def variance_and_cost(probe: Config) -> dict[str, Row]:
    """Measures each rung on the model that `probe` trained. A step is timed on one CPU thread."""
    weights, found = load(probe.out, device="cpu").decoder.state_dict(), {}
    torch.set_num_threads(1)
    for name, rung in ladder(probe.decoder).items():
        setup = prepare(probe.replace(**rung))
        setup.model.decoder.load_state_dict(weights)
        objective, settings, seconds = setup.objective, setup.settings, []
        val = Batches(
            setup.splits["val"], setup.cache, setup.model.vocabulary, settings, torch.device("cpu")
        )
        batch = val.first(settings.batch_size)
        _settle_baseline(setup, batch)
        variance = diagnostics.gradient_variance(objective, batch, DRAWS)
        for _ in range(TIMED):  # timed last, as a process's first steps are slow
            start = time.perf_counter()
            backpropagate(objective, batch, 1.0, settings.clip)
            seconds.append(time.perf_counter() - start)
        found[name] = {"variance": variance, "milliseconds": round(1000 * median(seconds))}
    return found


def _settle_baseline(setup: Setup, batch: Batch) -> None:
    """Lets a baseline that has a state of its own adapt to the model, which is left as it is.

    A learned baseline is fitted on the training batches, and never sees the measured `batch`.
    """
    objective = setup.objective
    if isinstance(objective.estimator, MovingAverage):
        with torch.no_grad():
            for _ in range(SETTLING):
                objective(batch)
    if isinstance(objective.estimator, LearnedBaseline):
        optimizer = torch.optim.Adam(objective.estimator.parameters(), BASELINE_LR)
        for training_batch in setup.batches(0):
            objective.zero_grad()
            backpropagate(objective, training_batch, 1.0, setup.settings.clip)
            optimizer.step()
        objective.zero_grad()


def measured(results: Path = RESULTS) -> dict[str, dict[str, Row]]:
    """Returns each decoder's rungs, with their variance, cost and mean CIDEr reading one cell."""
    stored, rows = files.read_json(results / "estimators.json"), trials.read("estimators", results)
    found = {decoder: entry["rungs"] for decoder, entry in stored.items()}
    for decoder, rungs in found.items():
        for name in rungs:
            rung = ladder(decoder)[name]
            runs = [row for row in rows if row["settings"] | {"seed": 0} == rung | {"seed": 0}]
            cider = fmean(row["cider"]["argmax"] for row in runs) if runs else None
            rungs[name] |= {"seeds": len(runs), "cider": cider}
    return dict(sorted(found.items()))


def draw(results: Path, picture: Path) -> None:
    found = measured(results)
    names = list(dict.fromkeys(name for x in sorted(found, reverse=True) for name in found[x]))
    figure, axes = plots.panels(3, width=8, height=2.8)
    styles = plots.line_styles(found)
    palette: dict[str, Any] = {name: {**x, "linestyle": ""} for name, x in styles.items()}
    for decoder, rungs in found.items():
        rows = [(x["variance"], x["milliseconds"], x["cider"]) for x in rungs.values()]
        heights = [names.index(name) + (0.13 if decoder == "xu" else -0.13) for name in rungs]
        for panel, values in zip(axes, zip(*rows, strict=True), strict=True):
            panel.plot(values, heights, **palette[decoder] | {"markersize": 5})
    labels = ("variance of the gradient", "milliseconds a step", "validation CIDEr, one cell")
    for panel, label in zip(axes, labels, strict=True):
        panel.set(xlabel=label, ylim=(len(names) - 0.5, -0.5))
        panel.set_yticks(range(len(names)), names if panel is axes[0] else [""] * len(names))
    axes[0].set_xscale("symlog", linthresh=1e-3)  # the exact sum's is zero
    largest = max(x["variance"] for rungs in found.values() for x in rungs.values())
    axes[0].set_xticks([0, 1e-2, 1, 1e2, 1e4])
    axes[0].set_xlim(-5e-4, 4 * largest)
    axes[1].set_xlim(left=0)
    plots.legend(figure, {f"--decoder {name}": look for name, look in palette.items()})
    plots.save_plot(figure, picture)


def runs(flags: Flags) -> list[Row]:
    rungs = [rung for decoder in flags.decoders for rung in ladder(decoder).values()]
    return [rung | {"seed": seed} for seed in range(flags.seeds) for rung in rungs]


def main() -> None:
    flags = tyro.cli(Flags, description=__doc__)
    file = flags.results / "estimators.json"
    trials.run("estimators", runs(flags), flags)
    found = files.read_json(file) if file.exists() else {}
    for decoder in flags.decoders:
        if decoder not in found or found[decoder]["rungs"].keys() != ladder(decoder).keys():
            found[decoder] = measure(decoder, found, flags)
            files.write_json(file, found)
    draw(flags.results, PICTURE if flags.adds_to_committed else flags.results / PICTURE.name)


if __name__ == "__main__":
    sys.exit(guarded(main))
