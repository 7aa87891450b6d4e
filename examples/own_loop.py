"""A training loop of your own, on the data, model and objective that `captioning train` uses.

python examples/own_loop.py
"""

import torch

import captioning


def train(config: captioning.Config, epochs: int, file: str) -> float:
    """Trains with AdamW, saves the best model as `file`, and returns its test CIDEr."""
    setup = captioning.prepare(config)
    steps = epochs * setup.steps_per_epoch
    optimizer = torch.optim.AdamW(setup.objective.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=3e-3, total_steps=steps)
    step, best = 0, -1.0

    for epoch in range(epochs):
        for batch in setup.batches(epoch):
            # Given the progress, hard attention begins with soft steps, as --anneal says.
            loss = setup.objective(batch, progress=step / steps)
            optimizer.zero_grad()
            (loss.total / batch.token_count).backward()
            torch.nn.utils.clip_grad_norm_(setup.objective.parameters(), 2.0)
            optimizer.step()
            schedule.step()
            step += 1

        scores = setup.validate()
        print(
            f"Epoch {epoch + 1}: validation loss {scores['loss']:.3f}, CIDEr {scores['cider']:.1f}"
        )
        if scores["cider"] > best:
            best = scores["cider"]
            setup.model.save(file)

    return captioning.evaluate(file, "test", trust=True)["cider"]


if __name__ == "__main__":
    cider = train(captioning.Config("hard", data="scenes"), 8, "runs/own-loop/model.safetensors")
    print(f"Test CIDEr: {cider:.1f}")
