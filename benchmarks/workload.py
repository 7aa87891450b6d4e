"""The benchmark's made-up work: a COCO-sized model, and captions of COCO's lengths."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.plain_weights import plain_copy
from captioning.config.options import Config
from captioning.config.settings import Settings
from captioning.data.vocabulary import END, PAD, SPECIALS
from captioning.encoders.backbone import root
from captioning.encoders.encoder import Grid
from captioning.model import build_decoder
from captioning.model.teacher_forcing import pad
from captioning.model.votes import Votes
from captioning.model.xu import Xu
from captioning.training.batches import Batch
from captioning.training.loop import backpropagate
from captioning.training.objective import Objective
from captioning.training.optimizers import build_optimizer
from captioning.training.planning import resolve
from captioning.training.recipe import DataStats

WORDS, IMAGES, CAPTIONS = 9490, 16, 5
GRIDS = {"7x7": Grid(7, 7, 2048, root), "14x14": Grid(14, 14, 512, root)}
# Words -> captions of that length in COCO's val2017. The last holds all longer ones too.
LENGTHS = dict(
    enumerate([210, 4039, 5559, 5348, 3805, 2499, 1451, 833, 464, 278, 171, 111, 69, 177], start=7)
)


def settings(attention: Any = "soft", **changes: Any) -> Settings:
    """The defaults for full COCO, at a fixed size of model and batch, with plain's optimiser."""
    sizes: dict[str, Any] = {"hidden_size": 512, "embedding_size": 512, "attention_size": 256}
    sizes |= {"batch_size": IMAGES, "optimizer": "adamw", "precision": "fp32"}
    return resolve(Config(attention, data="coco", **sizes | changes), DataStats(118_287, 591_753))


def new_decoder(config: Settings, grid: Grid, device: torch.device) -> Any:
    torch.manual_seed(0)
    return build_decoder(config, WORDS, grid).to(device)


def lengths(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    counts = np.array(list(LENGTHS.values()))
    return rng.choice(list(LENGTHS), shape, p=counts / counts.sum())


def mean_tokens() -> float:
    """The mean length of a caption with its end token."""
    return 1 + float(np.average(list(LENGTHS), weights=list(LENGTHS.values())))


def word_ids(rng: np.random.Generator, count: int) -> np.ndarray:
    """Drawn by Zipf's law."""
    return (WORDS - len(SPECIALS)) ** rng.random(count) // 1 + len(SPECIALS) - 1


def features(images: int, grid: Grid, device: torch.device) -> Tensor:
    rows, columns, depth, _ = grid
    return torch.randn(images, rows * columns, depth, device=device).relu().half()


def batch(number: int, grid: Grid, device: torch.device) -> Batch:
    """Sorted as training sorts its batches."""
    rng = np.random.default_rng(number)
    sizes = sorted(np.sort(lengths(rng, (IMAGES, CAPTIONS)))[:, ::-1].tolist(), reverse=True)
    limit = settings().max_words
    tokens = pad([[[*word_ids(rng, size), END][:limit] for size in image] for image in sizes])
    return Batch(features(IMAGES, grid, device), tokens, int((tokens != PAD).sum()))


def our_step(config: Settings, grid: Grid, device: torch.device) -> Callable[[Batch], None]:
    return step_of(Objective(new_decoder(config, grid, device), config).to(device))


def step_of(objective: Objective) -> Callable[[Batch], None]:
    """Returns a function that does with a batch what the training loop does."""
    config = objective.settings
    optimizer = build_optimizer(objective, config)

    def step(batch: Batch) -> None:
        backpropagate(objective, batch, 1.0, config.clip)
        optimizer.step()

    return step


def plain_step(config: Settings, grid: Grid, device: torch.device) -> Callable[[Batch], None]:
    model = plain_copy(new_decoder(config, grid, device), config)
    decay = config.weight_decay
    optimizer = torch.optim.AdamW(model.parameters(), config.lr, weight_decay=decay)

    def step(batch: Batch) -> None:
        copies = batch.features.float().repeat_interleave(CAPTIONS, dim=0)
        optimizer.zero_grad()
        loss = model.loss(copies, batch.tokens.flatten(0, 1).to(device))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), config.clip)
        optimizer.step()

    return step


def necessary_flops(config: Settings, grid: Grid, tokens: float, words: int = WORDS) -> float:
    """The model's matrix products in one step, on real tokens alone. Muon's are not counted.

    A multiply-add is two operations. Going back costs twice as much as going forward, except in
    the first layer, whose input needs no gradient.
    """
    hidden, inner = config.hidden_size, config.attention_size
    embedding, cells = config.embedding_size, grid.rows * grid.columns
    if config.decoder == "votes":
        per_token = (
            embedding * hidden + hidden * inner + cells * inner + cells * embedding
            + (embedding + hidden) * 4 * hidden  # the LSTM
            + (embedding + hidden) * embedding + embedding * words  # the output layer
        )  # fmt: skip
        per_image = cells * hidden * (inner + embedding) + hidden * 2 * hidden
        if config.attention == "hard":  # each cell's logits, and each pair's normaliser
            per_image += cells * embedding * words
            per_token += cells * (words - embedding)
        return _there_and_back(tokens * per_token, per_image, grid, config)
    per_token = (
        embedding * hidden + hidden * inner + cells * inner  # the query and its scores
        + cells * hidden + hidden  # the context and its gate
        + (embedding + 2 * hidden) * 4 * hidden  # the LSTM
        + (embedding + 2 * hidden) * embedding + embedding * words  # the output layer
    )  # fmt: skip
    per_image = cells * hidden * inner + hidden * 2 * hidden  # the keys and the first state
    return _there_and_back(tokens * per_token, per_image, grid, config)


def _there_and_back(of_tokens: float, per_image: float, grid: Grid, config: Settings) -> float:
    projection = grid.rows * grid.columns * grid.depth * config.hidden_size
    return 6 * of_tokens + config.batch_size * (6 * per_image + 4 * projection)


@torch.no_grad()
def teach_to_stop(decoder: Xu | Votes) -> None:
    """Make an untrained decoder end its captions after about as many words as COCO's have.

    One unit of the LSTM counts the words, and one unit of the output layer passes the count on
    to the end token. Without it, every caption would run to the limit.
    """
    hidden = decoder.lstm.hidden_size
    gates = torch.arange(4) * hidden
    w_ih, w_hh, bias, _ = decoder.lstm.parameters()
    w_ih[gates] = w_hh[gates] = 0
    bias[gates] = bias.new_tensor([9, 9, 0.05, 9])
    decoder.initial.weight[hidden] *= 0.5  # each image starts the count elsewhere
    decoder.initial.bias[hidden] = 0
    for name, parameter in decoder.named_parameters():
        if name.startswith("deep_"):
            parameter[0] = 0
    decoder.deep_state.weight[0, 0] = 1
    decoder.output.weight[END], decoder.output.bias[END] = 0, -27
    decoder.output.weight[END, 0] = 60
