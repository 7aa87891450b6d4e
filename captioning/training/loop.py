"""The training loop."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from captioning.config.settings import PrecisionName
from captioning.data.screening import Photo
from captioning.encoders.cache import FeatureCache
from captioning.evaluation.decoding import decode
from captioning.evaluation.grounding import movement
from captioning.evaluation.metrics import summarise
from captioning.evaluation.scoring import prepare_references
from captioning.inference.captioner import Captioner
from captioning.model.attention.readouts import find_readout
from captioning.runs.folder import Run
from captioning.runs.formats import read_tensors
from captioning.system import distributed
from captioning.system.console import log, progress
from captioning.system.devices import autocast, seeded, without_tf32
from captioning.system.errors import CaptioningError
from captioning.system.process import held_signals
from captioning.training import diagnostics, resume
from captioning.training.batches import Batch, Batches
from captioning.training.objective import Objective
from captioning.training.optimizers import build_optimizer, learning_rate
from captioning.training.self_critical import Cider, SelfCritical
from captioning.training.tracking import Tracker

LOG_EVERY = 10  # steps
PICTURES = 4  # validation overlays sent to W&B each epoch


def across_ranks(objective: Objective) -> nn.Module:
    if distributed.size() == 1:
        return objective
    settings = objective.settings
    # A control has no use for the query, and a plug-in may leave any parameter unused.
    unused = settings.attention in ("none", "random") or any(
        not type(part).__module__.startswith(("captioning.", "torch."))
        for part in (objective.readout, *objective.modules())
    )
    return DistributedDataParallel(objective, find_unused_parameters=unused)


def backpropagate(
    module: nn.Module, batch: Batch, done: float, clip: float, precision: PrecisionName = "fp32"
) -> tuple[dict[str, Tensor], Tensor]:
    """Leave the clipped gradient of the loss per token. Return this rank's sums, and the norm."""
    module.zero_grad()
    with autocast(batch.features.device, precision):
        loss = module(batch, done)
    with without_tf32():  # DDP takes the ranks' mean
        (loss.total * distributed.size() / batch.token_count).backward()
    norm = nn.utils.get_total_norm([p.grad for p in module.parameters() if p.grad is not None])
    if not norm.is_cpu or norm > clip:  # asking is free on a CPU, and would stall a GPU
        nn.utils.clip_grads_with_norm_(module.parameters(), clip, norm)
    return loss.sums, norm


class Trainer:
    """Takes up a run where its checkpoint left it."""

    def __init__(
        self,
        run: Run,
        model: Captioner,
        batches: Batches,
        cache: FeatureCache,
        splits: Mapping[str, Sequence[Photo]],
    ) -> None:
        self.run, self.model, self.settings = run, model, model.settings
        self.batches, self.cache = batches, cache
        self.train, self.val = splits["train"], splits["val"]
        texts = [photo.example.captions for photo in self.val]
        self.references = prepare_references(texts, self.settings.tokenizer)
        self.objective = Objective(model.decoder, self.settings).to(batches.device)
        self.optimizer = build_optimizer(self.objective, self.settings)
        self.state = resume.restore_checkpoint(run.checkpoint_file, self.objective, self.optimizer)
        self.module = across_ranks(self.objective)
        settings = self.settings
        reward_alone = settings.reward and settings.init
        self.last_epoch = settings.reward_epochs if reward_alone else settings.epochs  # of a stage
        anneals = settings.attention == "hard" and not reward_alone
        self.annealed_by = math.ceil(settings.anneal * settings.epochs * anneals)  # an epoch
        self.tracker = Tracker(run, self.settings, self.state)

    def fit(self) -> None:
        """The likelihood's stage, and then the reward's if there is one."""
        state, settings = self.state, self.settings
        self._save()
        if state.reward_from is None:
            if not (settings.reward and settings.init):
                self._fit_stage(0, settings.epochs)
            elif state.best_cider < 0:
                self.validate()  # the starting model is the one to beat
            if settings.reward:
                self.take_best()
                self.optimizer.state.clear()
                state.reward_from, state.likelihood_cider = state.epoch, state.best_cider
                self._save()
        if state.reward_from is not None:
            log.info(
                "Self-critical stage, from a validation CIDEr of %.1f.", state.likelihood_cider
            )
            reward = Cider([photo.example for photo in self.train], self.model.vocabulary)
            readout = find_readout("sample" if settings.attention == "hard" else settings.readout)
            estimator = self.objective.estimator
            by_path = estimator is not None and not estimator.needs_votes
            self.objective.word_loss = SelfCritical(reward, readout, settings.max_words, by_path)
            self.settings = replace(settings, lr=settings.reward_lr)
            for group in self.optimizer.param_groups:
                group["weight_decay"] = 0.0
            self._fit_stage(state.reward_from, settings.reward_epochs)

    def take_best(self) -> None:
        """Put the weights that were best on validation back into the model."""
        best = read_tensors(self.run.model_file, "model")[0] if distributed.is_main() else {}
        self.model.take_weights(distributed.from_main(best))

    def _fit_stage(self, first: int, epochs: int) -> None:
        state, per_epoch = self.state, self.batches.per_epoch
        self.last_epoch = first + epochs
        self.steps = range(first * per_epoch, self.last_epoch * per_epoch)
        if done := state.step - self.steps.start:
            log.info("Resuming %s at step %d of %d.", self.run.folder, state.step, self.steps.stop)
        # A log line draws the bar even during its delay, and tqdm then fails to wipe it.
        with progress(self.steps, "Training", "step", delay=0, initial=done) as self._bar:
            while state.epoch < self.last_epoch:
                since = max(state.best_epoch, first, self.annealed_by)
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

    def _step(self, batch: Batch, stop: bool) -> bool:
        """One update. Returns whether any rank wants to stop."""
        state, settings = self.state, self.settings
        seed = np.random.SeedSequence([settings.seed, state.step, distributed.rank()])
        done = state.step / self.steps.stop if state.reward_from is None else 1.0
        with seeded(int(seed.generate_state(1)[0]), self.batches.device):
            sums, norm = backpropagate(self.module, batch, done, settings.clip, settings.precision)
        shared = distributed.total(
            torch.stack([*sums.values(), norm, norm.new_tensor(stop)]).float()
        )
        *totals, norms, stops = shared.tolist()  # the step's one wait for the GPU
        if not math.isfinite(sum(totals) + norms):
            raise CaptioningError(
                f"The loss or its gradient is not finite at step {state.step + 1}. The last good "
                f"checkpoint stays in {self.run.folder}. Train again with a lower --lr."
            )
        rate = learning_rate(settings, state.step - self.steps.start, len(self.steps))
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        state.step += 1
        self._bar.update()

        for name, total in zip(sums, totals, strict=True):
            so_far, tokens = state.unlogged.get(name, (0, 0))
            state.unlogged[name] = [so_far + total, tokens + batch.token_count]
        if state.step % LOG_EVERY == 0 or state.step % self.batches.per_epoch == 0:
            self._log_training(lr=rate, grad_norm=norms / distributed.size())
        return stops > 0

    def _log_training(self, **latest: float) -> None:
        row = {name: total / tokens for name, (total, tokens) in self.state.unlogged.items()}
        self.state.unlogged = {}
        if "reward" in row:  # the captions were drawn, and so have their own length
            captions, tokens = row.pop("drawn_captions"), row.pop("drawn_tokens")
            row = {k: x / (captions if k == "reward" else tokens) for k, x in row.items()}
        if "advantage_mean" in row:
            variance = row.pop("advantage_square") - row["advantage_mean"] ** 2
            row["advantage_std"] = math.sqrt(max(variance, 0))
        self.tracker.log({"step": self.state.step, "epoch": self.state.epoch + 1, **row, **latest})
        self._bar.set_postfix(epoch=self.state.epoch + 1, loss=f"{row['loss']:.2f}", refresh=False)

    def validate(self) -> None:
        state, settings = self.state, self.settings
        captions = decode(self.model, self.val, self.cache, settings.beam, settings.readout)
        scores = summarise(self.references.tally([caption.scored_words for caption in captions]))
        annealing = 0 < state.epoch < self.annealed_by  # such a model is kept only until a hard one
        if best := not annealing and scores["cider"] >= state.best_cider:
            state.best_epoch, state.best_cider = state.epoch, scores["cider"]
        if (best or state.best_cider < 0) and distributed.is_main():
            self.model.save(self.run.model_file)
        scores |= movement([caption.attention for caption in captions])
        scores["loss"] = diagnostics.validation_loss(self.model, self.val, self.cache)
        row = {f"val_{name}": value for name, value in scores.items()}
        if self.objective.estimator and state.reward_from is None:
            probe = self.batches.first(diagnostics.IMAGES)
            row["grad_variance"] = diagnostics.gradient_variance(self.objective, probe)
        self.tracker.log(
            {"step": state.step, "epoch": state.epoch, **row, "seconds": round(state.seconds, 2)}
        )
        self.tracker.show(state.step, captions[:PICTURES])
        log.info(
            "Epoch %d/%d: CIDEr %.1f, BLEU-4 %.1f (val, %d images, beam %d, %s)%s",
            *(state.epoch, self.last_epoch, scores["cider"], scores["bleu4"]),
            *(len(self.val), settings.beam, settings.readout, ", the best so far" if best else ""),
        )

    def _save(self) -> None:
        file, words = self.run.checkpoint_file, self.model.vocabulary.words
        resume.save_checkpoint(file, self.objective, self.optimizer, self.state, words)
        self.tracker.wandb.commit()
