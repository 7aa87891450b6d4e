"""What every estimator takes and gives."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from captioning.model.forcing import Forcing
from captioning.model.trace import Trace
from captioning.settings import EstimatorSettings


class Estimate(NamedTuple):
    """The gradient of ``trace.log_prob + choice`` estimates that of the words' likelihood."""

    trace: Trace  # (B, N x copies, T)
    choice: Tensor | float = 0.0  # the same shape: advantage x log p(cell), whose value is idle
    logged: Mapping[str, Tensor] = MappingProxyType({})  # the same shape, averaged for the log


class Estimator(nn.Module):
    """Maps a `Forcing` to an `Estimate`. Its parameters are trained, and its buffers saved."""

    uses: tuple[str, ...] = ("samples", "reinforce_weight", "discount", "temperature")
    defaults: ClassVar[dict[str, float]] = {}  # for hard attention's settings that are left open
    least_samples = 1
    needs_votes = False  # whether it asks for a ballot

    def __init__(self, settings: EstimatorSettings) -> None:
        super().__init__()
        self.settings = settings

    def forward(self, forcing: Forcing) -> Estimate:
        raise NotImplementedError
