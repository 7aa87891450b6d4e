import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import captioning
from benchmarks import workload
from captioning.runs.folder import Run
from captioning.training.batches import Batch
from captioning.training.loop import backpropagate
from captioning.training.objective import Objective
from experiments import publish, seed_noise, variance


@pytest.mark.parametrize("decoder", ["votes", "xu"])
def test_the_benchmarks_necessary_work_is_what_torch_counts_without_padding(decoder, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    config, grid, cpu = (
        workload.settings(decoder=decoder),
        workload.GRIDS["7x7"],
        torch.device("cpu"),
    )
    objective = Objective(workload.new_decoder(config, grid, cpu), config)
    batch = Batch(workload.features(16, grid, cpu), torch.full((16, 5, 2), 9), 160)
    with FlopCounterMode(display=False) as counter:
        backpropagate(objective, batch, 1.0, 1.0)
    expected = pytest.approx(counter.get_total_flops(), rel=0.01)
    assert workload.necessary_flops(config, grid, 160) == expected


def test_measured_variance_falls_with_the_number_of_samples(runs):
    model = captioning.load(runs / "hard")
    batch = variance.first_batch(model, Run(runs / "hard").settings())
    one, four = (
        variance.measure(model, batch, {"estimator": "reinforce", "samples": n}, draws=60)
        for n in (1, 4)
    )
    assert one["variance"] / four["variance"] == pytest.approx(4, rel=0.4)


def test_seed_noise_tells_better_seeds_from_lucky_captions():
    rng = np.random.default_rng(0)
    lucky = rng.normal(80, 60, 900) + rng.normal(0, 30, (40, 900))
    alike, unlike = map(seed_noise.spreads, (lucky, lucky + rng.normal(0, 3, (40, 1))))
    assert [alike["expected"], unlike["expected"]] == pytest.approx([1, 1], rel=0.02)
    assert alike["found"] == pytest.approx(1, rel=0.3) and alike["p"] > 0.05 > unlike["p"]


def test_the_docs_tables_are_those_of_the_result_files():
    for page, text in publish.pages().items():
        assert page.read_text("utf-8") == text, "run: python -m experiments.publish"
