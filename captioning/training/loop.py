"""The training loop."""

import math
import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from captioning import distributed
from captioning.captioner import Captioner
from captioning.config import Config, known
from captioning.console import log, progress
from captioning.data.batches import Batch, Batches
from captioning.data.features import FeatureCache
from captioning.data.screening import Photo
from captioning.errors import CaptioningError
from captioning.evaluation.metrics import summarise
from captioning.evaluation.results import prepare_references
from captioning.run import Run
from captioning.training import checkpoint
from captioning.training.decoding import decode
from captioning.training.objectives import Objective, build_objective
from captioning.training.signals import held_signals
from captioning.training.tracking import Tracker
from captioning.viz import overlays

LOG_EVERY = 10  # steps
WARM_UP = 0.1  # of the steps
PICTURES = 4  # validation overlays sent to W&B each epoch


def build_optimizer(module: nn.Module, config: Config) -> torch.optim.Optimizer:
    """RMSProp is Adam without momentum. torch's own would add the decay to the gradient."""
    betas = (0.0, 0.99) if config.optimizer == "rmsprop" else (0.9, 0.999)
    return torch.optim.AdamW(
        module.parameters(), config.lr, betas, weight_decay=known(config.weight_decay), fused=True
    )


def learning_rate(config: Config, step: int, steps: int) -> float:
    if config.schedule == "constant":
        return config.lr
    warming = (step + 1) / math.ceil(WARM_UP * steps)
    cooling = max(0, step / steps - WARM_UP) / (1 - WARM_UP)
    return config.lr * min(warming, (1 + math.cos(math.pi * cooling)) / 2)


def across_ranks(objective: Objective) -> nn.Module:
    if distributed.size() == 1:
        return objective
    return DistributedDataParallel(
        objective,
        broadcast_buffers=False,
        find_unused_parameters=objective.config.attention in ("none", "random"),  # the query's
    )


def backpropagate(
    module: nn.Module, batch: Batch, done: float, clip: float
) -> tuple[dict[str, Tensor], Tensor]:
    """Leave the clipped gradient of the loss per token. Return this rank's sums, and the norm."""
    module.zero_grad()
    with distributed.autocast(batch.features.device):
        loss = module(batch.features, batch.tokens, done)
    (loss.total * distributed.size() / batch.token_count).backward()  # DDP takes the ranks' mean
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
        val: Sequence[Photo],
    ) -> None:
        self.run, self.model, self.config = run, model, model.config
        self.batches, self.cache, self.val = batches, cache, val
        self.references = prepare_references([photo.example.captions for photo in val])
        self.epochs: int = known(self.config.epochs)
        self.steps = self.epochs * batches.per_epoch
        self.objective = build_objective(model.decoder, self.config).to(batches.device)
        self.optimizer = build_optimizer(self.objective, self.config)
        self.state = checkpoint.restore(run.checkpoint_file, self.objective, self.optimizer)
        self.module = across_ranks(self.objective)
        self.tracker = Tracker(run, self.config, self.state)

    def fit(self) -> None:
        state = self.state
        if state.step:
            log.info("Resuming %s at step %d of %d.", self.run.folder, state.step, self.steps)
        self._save()
        with progress(range(self.steps), "Training", "step", initial=state.step) as self._bar:
            while state.epoch < self.epochs:
                if state.epoch - state.best_epoch >= self.config.patience:
                    log.info("Stopping early: no better CIDEr since epoch %d.", state.best_epoch)
                    break
                if state.step < (state.epoch + 1) * self.batches.per_epoch:
                    self._train_epoch()
                self._validate()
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
                if time.monotonic() - saved > self.config.checkpoint_seconds:
                    self._save()
                    saved = time.monotonic()
                clock = time.monotonic()
            self._save()
        if stop:  # the signal came to another rank
            raise KeyboardInterrupt

    def _step(self, batch: Batch, stop: bool) -> bool:
        """One update. Returns whether any rank wants to stop."""
        state, config = self.state, self.config
        seed = np.random.SeedSequence([config.seed, state.step, distributed.rank()])
        torch.manual_seed(int(seed.generate_state(1)[0]))
        sums, norm = backpropagate(self.module, batch, state.step / self.steps, config.clip)
        shared = distributed.total(
            torch.stack([*sums.values(), norm, norm.new_tensor(stop)]).float()
        )
        *totals, norms, stops = shared.tolist()  # the step's one wait for the GPU
        if not math.isfinite(sum(totals) + norms):
            raise CaptioningError(
                f"The loss or its gradient is not finite at step {state.step + 1}. The last good "
                f"checkpoint stays in {self.run.folder}. Train again with a lower --lr."
            )
        rate = learning_rate(config, state.step, self.steps)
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
        if "advantage_mean" in row:
            variance = row.pop("advantage_square") - row["advantage_mean"] ** 2
            row["advantage_std"] = math.sqrt(max(variance, 0))
        self.tracker.log({"step": self.state.step, "epoch": self.state.epoch + 1, **row, **latest})
        self._bar.set_postfix(epoch=self.state.epoch + 1, loss=f"{row['loss']:.2f}", refresh=False)

    def _validate(self) -> None:
        state, config = self.state, self.config
        captions = decode(self.model, self.val, self.cache, config.beam, config.readout)
        scores = summarise(self.references.tally([caption.words for caption in captions]))
        state.epoch += 1
        if best := scores["cider"] >= state.best_cider:
            state.best_epoch, state.best_cider = state.epoch, scores["cider"]
            if distributed.is_main():
                self.model.save(self.run.model_file)
        row = {f"val_{name}": value for name, value in scores.items()}
        self.tracker.log(
            {"step": state.step, "epoch": state.epoch, **row, "seconds": round(state.seconds, 2)}
        )
        if self.tracker.mirror.active:
            shown = captions[:PICTURES]
            pictures = overlays.same_size([caption.overlay() for caption in shown])  # for W&B
            self.tracker.mirror.log_pictures(state.step, [c.text for c in shown], pictures)
        log.info(
            "Epoch %d/%d: CIDEr %.1f, BLEU-4 %.1f (val, %d images, beam %d, %s)%s",
            *(state.epoch, self.epochs, scores["cider"], scores["bleu4"]),
            *(len(self.val), config.beam, config.readout, ", the best so far" if best else ""),
        )

    def _save(self) -> None:
        checkpoint.save(self.run.checkpoint_file, self.objective, self.optimizer, self.state)
