"""The second stage of a run: the training loop, with its checkpoints, logs and best model."""

import math
import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from captioning.config.settings import Settings
from captioning.model.attention.readouts import find_readout
from captioning.runs.folder import Run
from captioning.runs.formats import read_tensors
from captioning.system import distributed
from captioning.system.console import log, progress
from captioning.system.devices import seeded, without_tf32
from captioning.system.errors import CaptioningError
from captioning.system.process import held_signals
from captioning.training import checkpoints, diagnostics, fine_tuning
from captioning.training.batches import Batch
from captioning.training.objective import Objective
from captioning.training.optimizers import build_optimizer, learning_rate
from captioning.training.preparation import Setup
from captioning.training.self_critical import Cider, SelfCritical
from captioning.training.tracking import Tracker

LOG_EVERY = 10  # steps


def across_ranks(objective: Objective) -> nn.Module:
    """Wraps the objective so that its gradient is averaged over torchrun's processes, if any."""
    if distributed.size() == 1:
        return objective
    # A control does not use the query, a soft step does not use the estimator's parameters, and a
    # plug-in may leave any parameter unused.
    is_control = objective.settings.attention in ("none", "random")
    estimator_learns = objective.estimator and list(objective.estimator.parameters())
    has_plugin = any(
        not type(part).__module__.startswith(("captioning.", "torch."))
        for part in (objective.readout, *objective.modules())
    )
    unused = bool(is_control or estimator_learns or has_plugin)
    return DistributedDataParallel(objective, find_unused_parameters=unused)


def backpropagate(
    module: nn.Module, batch: Batch, done: float, clip: float
) -> tuple[dict[str, Tensor], Tensor]:
    """Computes and clips the gradient of the loss per token.

    `done` is the share of the run that is over. Returns this rank's sums to log, and the gradient's
    norm before clipping.
    """
    module.zero_grad()
    loss = module(batch, done)
    with without_tf32():  # DDP averages over the ranks, but `token_count` already counts them all
        (loss.total * distributed.size() / batch.token_count).backward()
    norm = nn.utils.get_total_norm([p.grad for p in module.parameters() if p.grad is not None])
    if not norm.is_cpu or norm > clip:  # reading the norm is free on a CPU, but would stall a GPU
        nn.utils.clip_grads_with_norm_(module.parameters(), clip, norm)
    return loss.sums, norm


class Plan(NamedTuple):
    """The length of a run as it was planned at some step. `resume --epochs` changes it."""

    epochs: int  # which the learning rate's schedule spans
    shortest: int  # of all plans so far; annealing spans this, so that it never starts again
    made_at: int  # the step at which this plan was made

    @classmethod
    def at(cls, step: int, settings: Settings) -> "Plan":
        changes = [0, *(at for at in settings.extended_at if at <= step)]
        lengths = (*settings.extended_from, settings.epochs)[: len(changes)]
        return cls(lengths[-1], min(lengths), changes[-1])


class Trainer:
    """Trains a `Setup` in a run folder, from wherever the folder's checkpoint left off."""

    def __init__(self, setup: Setup, run: Run, arm: str) -> None:
        self.setup, self.run, self.settings = setup, run, setup.settings
        self.model, self.objective, self.batches = setup.model, setup.objective, setup.train_batches
        self.optimizer = build_optimizer(self.objective, self.settings)
        self.is_new = not distributed.from_main(run.checkpoint_file.exists())
        self.state = checkpoints.restore_checkpoint(
            run.checkpoint_file, self.objective, self.optimizer
        )
        self.module = across_ranks(self.objective)
        self.reward_only = bool(self.settings.reward and self.settings.init)
        self.last_epoch = self.settings.reward_epochs if self.reward_only else self.settings.epochs
        self.tracker = Tracker(run, self.settings, self.state, arm)

    def fit(self) -> None:
        """Trains on the likelihood, then on any reward. The model ends with the best weights."""
        state, settings, parent = self.state, self.settings, self.setup.parent
        if parent and self.is_new and not self.reward_only:
            with fine_tuning.without_new_words(self.model, parent):
                self.validate()  # the starting model is epoch 0, the one to beat
        self._save()
        if state.reward_from is None:
            if not self.reward_only:
                self._fit_stage(0, settings.epochs)
            elif state.best_cider < 0:
                self.validate()  # the starting model is the one to beat
            if settings.reward:
                self._take_best()
                self.optimizer.state.clear()
                state.reward_from, state.likelihood_cider = state.epoch, state.best_cider
                self._save()
        if state.reward_from is not None:
            self._switch_to_reward()
            self._fit_stage(state.reward_from, settings.reward_epochs)
        self._take_best()

    def close(self) -> None:
        self.tracker.close()

    def _switch_to_reward(self) -> None:
        settings, estimator = self.settings, self.objective.estimator
        log.info(
            "Self-critical stage, from a validation CIDEr of %.1f.", self.state.likelihood_cider
        )
        examples = [photo.example for photo in self.setup.splits["train"]]
        reward = Cider(examples, self.model.vocabulary)
        readout = find_readout("sample" if settings.attention == "hard" else settings.readout)
        by_path = estimator is not None and not estimator.needs_votes
        self.objective.word_loss = SelfCritical(reward, readout, settings.max_words, by_path)
        self.settings = replace(settings, lr=settings.reward_lr)
        for group in self.optimizer.param_groups:
            group["weight_decay"] = 0.0

    def _take_best(self) -> None:
        """Puts the weights that were best on validation back into the model."""
        best = read_tensors(self.run.model_file, "model")[0] if distributed.is_main() else {}
        self.model.take_weights(distributed.from_main(best))

    def _annealed_by(self, step: int) -> int:
        """The first epoch that ends after hard attention's annealing is over."""
        if self.settings.attention != "hard" or self.reward_only:
            return 0
        return math.ceil(self.settings.anneal * Plan.at(step, self.settings).shortest)

    def _fit_stage(self, first: int, epochs: int) -> None:
        state, per_epoch = self.state, self.batches.per_epoch
        self.last_epoch = first + epochs
        self.steps = range(first * per_epoch, self.last_epoch * per_epoch)
        done = state.step - self.steps.start
        if done:
            log.info("Resuming %s at step %d of %d.", self.run.folder, state.step, self.steps.stop)
        # A log line draws the bar even during its delay, and tqdm then fails to wipe it.
        with progress(self.steps, "Training", "step", delay=0, initial=done) as self._bar:
            while state.epoch < self.last_epoch:
                extended = Plan.at(state.step, self.settings).made_at // per_epoch
                since = max(state.best_epoch, first, self._annealed_by(state.step), extended)
                if state.epoch - since >= self.settings.patience:
                    log.info("Stopping early: no better CIDEr since epoch %d.", state.best_epoch)
                    break
                if state.step < (state.epoch + 1) * per_epoch:
                    self._train_epoch()
                state.epoch += 1
                self.validate()
                self._save()

    def _train_epoch(self) -> None:
        self.module.train()
        stop = False
        with held_signals() as signals:
            saved = clock = time.monotonic()
            for batch in self.batches.rest_of_epoch(self.state.step):
                stop = self._step(batch, stop=bool(signals))
                self.state.seconds += time.monotonic() - clock
                if stop:
                    break
                if time.monotonic() - saved > self.settings.checkpoint_seconds:
                    self._save()
                    saved = time.monotonic()
                clock = time.monotonic()
            self._save()
        if stop:  # the signal came to another rank
            raise KeyboardInterrupt

    def _schedule(self) -> tuple[float, float]:
        """Returns this step's learning rate, and the share of the run that is over."""
        step, settings, per_epoch = self.state.step, self.settings, self.batches.per_epoch
        if self.state.reward_from is not None:
            return learning_rate(settings, step - self.steps.start, len(self.steps)), 1.0
        plan = Plan.at(step, settings)
        rate = learning_rate(settings, step, plan.epochs * per_epoch)
        return rate, min(step / (plan.shortest * per_epoch), 1.0)

    def _step(self, batch: Batch, stop: bool) -> bool:
        """Makes one update. Returns whether any rank has been asked to stop."""
        state, settings = self.state, self.settings
        rate, done = self._schedule()
        seed = np.random.SeedSequence([settings.seed, state.step, distributed.rank()])
        with seeded(int(seed.generate_state(1)[0]), self.batches.device):
            sums, norm = backpropagate(self.module, batch, done, settings.clip)
        own = torch.stack([*sums.values(), norm, torch.full_like(norm, stop)]).float()
        *totals, norms, stops = distributed.total(own).tolist()  # the step's one wait for the GPU
        if not math.isfinite(sum(totals) + norms):
            raise CaptioningError(
                f"The loss or its gradient is not finite at step {state.step + 1}. The last good "
                f"checkpoint stays in {self.run.folder}. Train again with a lower --lr."
            )
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        state.step += 1
        self._bar.update()

        for name, total in zip(sums, totals, strict=True):
            so_far, tokens = state.unlogged.get(name, (0, 0))
            state.unlogged[name] = [so_far + total, tokens + batch.token_count]
        if state.step % LOG_EVERY == 0 or state.step % self.batches.per_epoch == 0:
            latest = {"lr": rate, "grad_norm": norms / distributed.size()}
            if self.objective.estimator and state.reward_from is None:
                latest["soft_share"] = self.objective.soft_share(done)
            self._log_training(latest)
        return stops > 0

    def _log_training(self, latest: dict[str, float]) -> None:
        """Logs the means per token since the last row, with the `latest` step's own values."""
        row = {name: total / tokens for name, (total, tokens) in self.state.unlogged.items()}
        self.state.unlogged = {}
        if "drawn_captions" in row:  # sampled captions are not as long as the references
            captions, tokens = row.pop("drawn_captions"), row.pop("drawn_tokens")
            row = {k: x / (captions if k == "reward" else tokens) for k, x in row.items()}
        if {"advantage_mean", "advantage_square"} <= row.keys():
            variance = row.pop("advantage_square") - row["advantage_mean"] ** 2
            row["advantage_std"] = math.sqrt(max(variance, 0))
        self.tracker.log({"step": self.state.step, "epoch": self.state.epoch + 1, **row, **latest})
        self._bar.set_postfix(epoch=self.state.epoch + 1, loss=f"{row['loss']:.2f}", refresh=False)

    def validate(self) -> None:
        """Scores the model on the validation split, logs that, and saves it if it is the best."""
        state, settings, photos = self.state, self.settings, self.setup.splits["val"]
        scores, captions = self.setup.validation()
        # A model that is still partly soft is saved only until there is a hard one.
        annealing = 0 < state.epoch < self._annealed_by(max(state.step - 1, 0))
        best = not annealing and scores["cider"] >= state.best_cider
        if best:
            state.best_epoch, state.best_cider = state.epoch, scores["cider"]
        if (best or state.best_cider < 0) and distributed.is_main():
            self.model.save(self.run.model_file)
        row = {f"val_{name}": value for name, value in scores.items()}
        if self.objective.estimator and state.reward_from is None:
            probe = self.batches.first(diagnostics.IMAGES)
            row["grad_variance"] = diagnostics.gradient_variance(self.objective, probe)
        self.tracker.log(
            {"step": state.step, "epoch": state.epoch, **row, "seconds": round(state.seconds, 2)}
        )
        self.tracker.show(state.step, photos, captions)
        log.info(
            "Epoch %d/%d: CIDEr %.1f, BLEU-4 %.1f (val, %d images, beam %d, %s)%s",
            *(state.epoch, self.last_epoch, scores["cider"], scores["bleu4"]),
            *(len(photos), settings.beam, settings.readout, ", the best so far" if best else ""),
        )

    def _save(self) -> None:
        file, words = self.run.checkpoint_file, self.model.vocabulary.words
        checkpoints.save_checkpoint(file, self.objective, self.optimizer, self.state, words)
        self.tracker.wandb.commit()
