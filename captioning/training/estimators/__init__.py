"""How the gradient reaches the choice of cell."""

from captioning import plugins
from captioning.training.estimators import ballots, paths
from captioning.training.estimators.base import Estimator

ESTIMATORS: dict[str, type[Estimator]] = {
    "vimco": ballots.Vimco,
    "exact": ballots.Exact,
    "leave-one-out": paths.LeaveOneOut,
    "soft-baseline": paths.SoftBaseline,
    "paper": paths.MovingAverage,
    "reinforce": paths.Reinforce,
    "gumbel": paths.Gumbel,
}


def find_estimator(name: str) -> type[Estimator]:
    return plugins.find("--estimator", name, ESTIMATORS, Estimator)
