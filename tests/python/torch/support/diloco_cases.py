"""A DiLoCo program that a seed picks, whose runs can be compared bit for bit."""

import hashlib
import random

import torch
from torch import nn

from lightship.torch import DiLoCo

INNER = [
    lambda p: torch.optim.SGD(p, lr=0.05),
    lambda p: torch.optim.SGD(p, lr=0.05, momentum=0.9, weight_decay=0.01),
    lambda p: torch.optim.AdamW(p, lr=0.01),
    lambda p: torch.optim.AdamW(p, lr=0.01, fused=True),
    lambda p: torch.optim.Adam(p, lr=torch.tensor(0.01), amsgrad=True, foreach=False),
    lambda p: torch.optim.NAdam(p, lr=0.01),
    lambda p: torch.optim.RMSprop(p, lr=0.01, momentum=0.5, centered=True),
    lambda p: torch.optim.Adagrad(p, lr=0.05),
]
OUTER = [
    lambda p: torch.optim.SGD(p, lr=1),
    lambda p: torch.optim.SGD(p, lr=0.7, momentum=0.9, nesterov=True),
    lambda p: torch.optim.AdamW(p, lr=0.01, fused=True),
]
SCHEDULERS = [
    lambda o: torch.optim.lr_scheduler.ExponentialLR(o, 0.95),
    lambda o: torch.optim.lr_scheduler.MultiStepLR(o, [2, 5, 9], 0.5),
    lambda o: torch.optim.lr_scheduler.StepLR(o, 3, 0.7),
]


class Net(nn.Module):
    def __init__(self, pick):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 2)
        self.norm = nn.BatchNorm2d(3)
        self.first, self.second = nn.Linear(12, 12), nn.Linear(12, 12)
        self.drop = nn.Dropout(pick.choice([0, 0.3]))
        self.head = nn.Linear(12, 1).to(pick.choice([torch.float32, torch.bfloat16, torch.float64]))
        if pick.random() < 0.5:
            self.second.weight = self.first.weight
        if pick.random() < 0.5:
            self.to(memory_format=torch.channels_last)

    def forward(self, images):
        hidden = self.norm(self.conv(images)).flatten(1)
        hidden = self.second(self.drop(self.first(hidden).tanh()))
        return self.head(hidden.to(self.head.weight.dtype))


class Case:
    """Make one for each run. `trace` has a hash of all the state before each inner step."""

    def __init__(self, seed, **options):
        pick = random.Random(seed)
        torch.manual_seed(seed)
        self.model = model = Net(pick)
        self.fragments, self.window = pick.choice([1, 1, 2, 3, 5]), pick.choice([1, 2, 3, 4])
        self.steps = self.window * pick.randint(3, 7)
        self._freeze_at, self._thaw_at = (pick.randrange(2 * self.steps) for _ in range(2))
        self._thawed_in_a_new_group = pick.random() < 0.5
        self._stride = pick.choice([1, 1, 2])  # The inner steps over which gradients are summed.
        model.norm.weight.requires_grad_(False)
        late = model.norm.weight if self._thawed_in_a_new_group else None
        self.inner = pick.choice(INNER[:-1] if late is not None else INNER)(
            [p for p in model.parameters() if p is not late]
        )
        self.outer = pick.choice(OUTER)(model.parameters())
        self.scheduler = pick.choice(SCHEDULERS)(self.inner)
        self.seen = torch.zeros(())
        self.trace = {}
        batches = pick.choice([1, 2])
        self._delay = pick.randrange(self.window) if seed % 2 else 0
        self._runs_collectives = pick.random() < 0.5
        self.diloco = DiLoCo(
            model,
            self.inner,
            self.outer,
            sync_every=self.window * self.fragments,
            fragments=self.fragments,
            state={"scheduler": self.scheduler, "seen": self.seen},
            seed=seed,
            batches_per_replica=batches,
            delay=self._delay,
            blend=pick.choice([0, 0.25]) if seed % 2 else 0,
            **options,
        )

    def inner_step(self, step):
        self.trace[step] = self.digest()
        model = self.model
        if self._runs_collectives:
            self.diloco.replica_group.barrier().wait()
        if step == self._freeze_at:
            model.conv.requires_grad_(False)
        if step == self._thaw_at:
            model.norm.weight.requires_grad_(True)
            if self._thawed_in_a_new_group:
                self.inner.add_param_group({"params": [model.norm.weight], "lr": 0.02})
        if step % self._stride == 0:
            self.inner.zero_grad()
        for index in self.diloco.batches():
            images = torch.randn(4, 2, 3, 3)
            (model(images).flatten() - images.mean((1, 2, 3))).square().mean().backward()
            self.seen += index
        if (step + 1) % self._stride == 0:
            self.inner.step()
            self.scheduler.step()

    def votes_in(self, step):
        """Whether the window's vote runs in the background of this inner step."""
        return not self._runs_collectives and step % self.window >= self.window - self._delay

    def updates_in(self, step):
        return (step + 1) % self._stride == 0

    def digest(self):
        parts = [self.model, self.inner, self.outer, self.scheduler]
        return _digest([part.state_dict() for part in parts] + [self.seen])


def _digest(value):
    if isinstance(value, torch.Tensor):
        value = [str(value.dtype), value.double().tolist()]
    elif isinstance(value, dict):
        value = sorted((str(key), _digest(item)) for key, item in value.items())
    elif isinstance(value, list | tuple):
        value = [_digest(item) for item in value]
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
