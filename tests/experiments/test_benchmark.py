import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import workload
from captioning.training.batches import Batch
from captioning.training.loop import backpropagate
from captioning.training.objective import Objective


@pytest.mark.parametrize("own", [{}, {"decoder": "xu"}, {"attention": "hard"}], ids=str)
def test_the_benchmarks_necessary_work_is_what_torch_counts_without_padding(own, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    config, grid, cpu = (
        workload.settings(**own),
        workload.GRIDS["7x7"],
        torch.device("cpu"),
    )
    objective = Objective(workload.new_decoder(config, grid, cpu), config)
    batch = Batch(workload.features(16, grid, cpu), torch.full((16, 5, 2), 9), 160)
    with FlopCounterMode(display=False) as counter:
        backpropagate(objective, batch, 1.0, 1.0)
    expected = pytest.approx(counter.get_total_flops(), rel=0.01)
    assert workload.necessary_flops(config, grid, 160) == expected
