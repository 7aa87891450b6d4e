"""Settings that would make no difference to a run. Each part declares those that it uses."""

from captioning.attention.scores import Score, find_score
from captioning.attention.windows import Window, find_window
from captioning.config import flag
from captioning.settings import Settings
from captioning.training.estimators import find_estimator
from captioning.training.estimators.base import Estimator

OF_HARD = ("estimator", "entropy_weight", "entropy_decay", "expected_share", "anneal")
OF_LOOKING = ("score", "window", "readout", "doubly_stochastic", *Score.uses, *Window.uses)


def idle_settings(settings: Settings) -> dict[str, str]:
    """Each one's name, and the reason."""
    idle: dict[str, str] = {}

    def unless_used(names: tuple[str, ...], used: tuple[str, ...], part: str) -> None:
        reason = f"{flag(part)} {getattr(settings, part)} has no use for it"
        idle.update({name: reason for name in names if name not in used})

    if settings.attention in ("none", "random"):
        reason = f"the control {settings.attention} does not choose where to look"
        idle |= dict.fromkeys(OF_LOOKING, reason)
    else:
        unless_used(Score.uses, find_score(settings.score).uses, "score")
        unless_used(Window.uses, find_window(settings.window).uses, "window")
    if settings.attention != "soft":
        idle["focus"] = "it is for soft attention"
    if settings.attention == "hard":
        unless_used(Estimator.uses, find_estimator(settings.estimator).uses, "estimator")
        if settings.entropy_weight == 0:
            idle["entropy_decay"] = "--entropy-weight is 0"
    else:
        idle |= dict.fromkeys((*OF_HARD, *Estimator.uses), "it is for hard attention")
    if not settings.reward:
        idle |= dict.fromkeys(("reward_epochs", "reward_lr"), "it needs --reward")
    elif settings.init:
        reason = "with --init, --reward is the only stage, and has --reward-epochs and --reward-lr"
        idle |= dict.fromkeys(("epochs", "lr", "label_smoothing", "weight_decay"), reason)
    if not settings.intra:
        idle |= dict.fromkeys(("intra_score", "intra_heads"), "it needs --intra")
    return idle
