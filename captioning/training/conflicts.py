"""Finds settings that cannot be combined, and settings that others leave without effect."""

from captioning.config.settings import Settings, flag
from captioning.model import find_decoder, has_marginal
from captioning.model.attention.readouts import find_readout
from captioning.model.attention.scores import Score, find_score
from captioning.model.attention.windows import Window, find_window
from captioning.system.errors import CaptioningError
from captioning.training.estimators import Estimator, find_estimator
from captioning.training.loss_terms import find_term

MOST_TILES_A_SIDE = 12


def refuse_conflicts(settings: Settings) -> None:
    """Raises if the settings name an unknown part, or parts that cannot work together."""
    for name in settings.loss:
        find_term(name)
    if len(settings.extended_at) != len(settings.extended_from):
        raise CaptioningError(
            "--extended-at and --extended-from must have as many numbers as each other. To train "
            "a run for longer, leave both out and use `captioning resume RUN --epochs N`."
        )
    if settings.attention not in ("none", "random"):
        find_window(settings.window)
        if find_score(settings.score).same_width and not settings.project_cells:
            raise CaptioningError(
                f"--score {settings.score} needs cells as wide as the state. Add --project-cells."
            )
    if find_readout(settings.readout).mixes_words and not has_marginal(settings):
        raise CaptioningError(
            f"--readout {settings.readout} is for hard attention under --decoder votes, with its "
            "built-in step. Leave it out."
        )
    if settings.tiles and (settings.grid or 0) > MOST_TILES_A_SIDE:
        raise CaptioningError(
            f"--tiles encodes every cell as a picture, so --grid {settings.grid} is too many. "
            f"Give at most {MOST_TILES_A_SIDE}."
        )
    if settings.attention == "soft" and settings.readout in ("argmax", "sample"):
        raise CaptioningError(
            f"--readout {settings.readout} passes no gradient to soft attention. Train with hard "
            "attention, or give it to `captioning evaluate` afterwards."
        )
    if settings.intra and not settings.project_cells:
        raise CaptioningError("--intra works on projected cells. Add --project-cells.")
    if settings.intra and settings.hidden_size % settings.intra_heads:
        raise CaptioningError(
            f"--intra-heads {settings.intra_heads} does not divide the hidden size, "
            f"{settings.hidden_size}. Change one of them."
        )
    if settings.attention == "hard":
        estimator = find_estimator(settings.estimator)
        named = f"{flag('estimator')} {settings.estimator}"
        if estimator.needs_votes and not find_decoder(settings.decoder).gives_cell_log_probs():
            raise CaptioningError(
                f"{named} tries many cells for each word, which only --decoder votes can do, with "
                "its built-in step. Choose that decoder, or --estimator leave-one-out."
            )
        if settings.samples < estimator.least_samples:
            raise CaptioningError(
                f"{named} compares its samples with each other, so --samples {settings.samples} "
                f"is too few. Give {estimator.least_samples} or more, or choose another estimator."
            )


OF_HARD = (
    *("estimator", "entropy_weight", "entropy_decay", "expected_share", "anneal"),
    *Estimator.uses,
)
OF_ATTENTION = ("sentinel", "score", "window", "readout", "doubly_stochastic")


def unused_settings(settings: Settings) -> dict[str, str]:
    """Returns the settings that have no effect beside the others, as name -> reason."""
    unused: dict[str, str] = {}

    def unless_used(names: tuple[str, ...], used: tuple[str, ...], part: str) -> None:
        reason = f"{flag(part)} {getattr(settings, part)} has no use for it"
        unused.update({name: reason for name in names if name not in used})

    if settings.attention in ("none", "random"):
        reason = f"the control {settings.attention} does not choose where to look"
        unused |= dict.fromkeys((*OF_ATTENTION, *Score.uses, *Window.uses), reason)
    else:
        unless_used(Score.uses, find_score(settings.score).uses, "score")
        unless_used(Window.uses, find_window(settings.window).uses, "window")
    if settings.attention != "soft":
        unused["focus"] = "it is for soft attention"
    if settings.attention == "hard":
        unless_used(Estimator.uses, find_estimator(settings.estimator).uses, "estimator")
        if settings.entropy_weight == 0:
            unused["entropy_decay"] = "--entropy-weight is 0"
    else:
        unused |= dict.fromkeys(OF_HARD, "it is for hard attention")
    if not settings.reward:
        unused |= dict.fromkeys(("reward_epochs", "reward_lr"), "it needs --reward")
    elif settings.init:
        reason = "with --init, --reward is the only stage, and has --reward-epochs and --reward-lr"
        unused |= dict.fromkeys(("epochs", "lr", "label_smoothing", "weight_decay"), reason)
    if not settings.intra:
        unused |= dict.fromkeys(("intra_score", "intra_heads"), "it needs --intra")
    return unused
