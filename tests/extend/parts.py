"""Plug-ins of each kind, as a researcher would write them, and some that are wrong."""

import torch
from torch import nn

from captioning.extend import Backbone, LossTerm, Pick, Readout, Reinforce, Score, Votes, Window, Xu


class Distance(Score):
    uses = ()

    def forward(self, query, keys):
        return -(query[:, :, None] - keys[:, None]).square().mean(-1)


class TopDown(Window):
    def forward(self, query, position):
        return -(self.cells[:, 0] - position[..., None] / 2).abs() / self.radius


class Sharper(Readout):
    def __call__(self, log_alpha, position):
        return Pick.mixture((2 * log_alpha).softmax(-1))


class Learnt(Reinforce):
    """One learnt number as the baseline."""

    def __init__(self, settings):
        super().__init__(settings)
        self.level = nn.Parameter(torch.zeros(()))

    def forward(self, forcing):
        estimate = super().forward(forcing)
        error = (self.level - estimate.trace.log_prob.detach()).square() * estimate.trace.mask
        return estimate._replace(choice=estimate.choice - error)

    def reward_and_baseline(self, trace):
        return trace.log_prob, self.level


class Strips(Backbone):
    """Two rows of four cells."""

    image_size, signed = 32, True

    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 12, (16, 8), (16, 8))

    def forward(self, images):
        return self.patches(images)


def squares():
    return nn.Sequential(nn.Conv2d(3, 8, 32, 32), nn.ReLU())


class Transposed(Score):
    def forward(self, query, keys):
        return keys @ query.mT


class Gossiping(Score):
    def forward(self, query, keys):
        return query @ (keys - keys.mean(0)).mT


class HalfDetached(Score):
    def forward(self, query, keys):
        return query.detach() @ keys.mT


class Surrogate(HalfDetached):
    surrogate_gradient = True


class Counting(Readout):
    """It takes the number of captions for the word's position."""

    def __call__(self, log_alpha, position):
        return Pick.mixture((log_alpha * log_alpha.shape[1]).softmax(-1))


class Unnormalised(Readout):
    def __call__(self, log_alpha, position):
        return Pick.mixture(log_alpha.sigmoid())


class Mislabelled(Strips):
    signed = False


class Forgetful(Xu):
    """It keeps a part of its state on the module, where beam search cannot reorder it."""

    def start(self, memory, captions):
        self.last = None
        return super().start(memory, captions)

    def step(self, memory, state, word, position, readout):
        state, logits, attention = super().step(memory, state, word, position, readout)
        before, self.last = self.last, logits.detach()
        if before is not None and before.shape == logits.shape:
            logits = logits + (before > 0)
        return state, logits, attention


class Flat(Xu):
    def start(self, memory, captions):
        return super().start(memory, captions), memory.mean[:, 0]

    def step(self, memory, state, word, position, readout):
        own, logits, attention = super().step(memory, state[0], word, position, readout)
        return (own, state[1]), logits, attention


class Shifted(Votes):
    def step(self, memory, state, word, position, readout):
        state, logits, attention = super().step(memory, state, word, position, readout)
        return state, 2 * logits, attention


class Scaled(Distance):
    def __init__(self, sizes, scale=1.0):
        super().__init__(sizes)
        self.scale = float(scale)

    def forward(self, query, keys):
        return self.scale * super().forward(query, keys)


class Tempered(Readout):
    def __init__(self, power):
        self.power = power

    def __call__(self, log_alpha, position):
        return Pick.mixture((self.power * log_alpha).softmax(-1))


class Peaked(LossTerm):
    def __init__(self, settings, weight=0.1):
        super().__init__(settings)
        self.weight = weight

    def forward(self, trace, batch):
        return self.weight * (1 - trace.weights.amax(-1))[trace.mask].sum()


class Probe(LossTerm):
    """Predicts each word's log-probability from the state. It has parameters and a buffer."""

    def __init__(self, settings):
        super().__init__(settings)
        self.layer = nn.Linear(settings.hidden_size, 1)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, trace, batch):
        self.calls += 1
        error = self.layer(trace.hidden)[..., 0] - trace.log_prob.detach()
        return 0.1 * error.square()[trace.mask].sum()


class Averaged(LossTerm):
    def forward(self, trace, batch):
        return trace.weights.amax(-1)[trace.mask].mean()


class Unmasked(LossTerm):
    def forward(self, trace, batch):
        return (1 - trace.weights.amax(-1)).sum()


class Unsummed(LossTerm):
    def forward(self, trace, batch):
        return trace.log_prob


class Rooted(LossTerm):
    def forward(self, trace, batch):
        return (trace.log_prob - trace.log_prob.detach()).sqrt().sum()
