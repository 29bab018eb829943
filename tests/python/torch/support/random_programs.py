"""Random models, optimizers and schedulers, for exact.py."""

import random

import torch
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler as schedules
from torch.optim.swa_utils import AveragedModel

from exact import HEALS, Program

WIDTH = 4


class Tagged(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


class Custom(optim.Optimizer):
    """Its state appears at the first step, and is of every kind that load_state_dict converts."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                if not state:
                    state["sum"] = torch.zeros_like(p, dtype=torch.float64).as_subclass(Tagged)
                    state["sum"].decay = 0.9
                    state.update(mode="sign", counts=[torch.zeros((), dtype=torch.int64)])
                state["sum"].mul_(state["sum"].decay).add_(p.grad)
                state["counts"][0] += 1
                direction = getattr(state["sum"], state["mode"])() / state["counts"][0]
                p.sub_(direction * torch.rand_like(p), alpha=group["lr"])


OPTIMIZERS = [
    Custom,
    optim.Adafactor,
    optim.Adagrad,
    optim.Adamax,
    optim.ASGD,
    optim.NAdam,
    optim.RAdam,
    optim.Rprop,
    lambda p, lr: optim.Adam(p, lr, amsgrad=True, foreach=True),
    lambda p, lr: optim.Adam(p, lr, fused=True),
    lambda p, lr: optim.AdamW(p, lr, fused=True),
    lambda p, lr: optim.AdamW(p, torch.tensor(lr)),
    lambda p, lr: optim.RMSprop(p, lr, momentum=0.5, centered=True),
    lambda p, lr: optim.SGD(p, lr, momentum=0.9, nesterov=True),
]
SCHEDULERS = [
    lambda o: schedules.ChainedScheduler([schedules.LinearLR(o), schedules.ExponentialLR(o, 0.9)]),
    lambda o: schedules.CosineAnnealingWarmRestarts(o, 2, 2),
    lambda o: schedules.CyclicLR(o, 0.001, 0.01, 3, cycle_momentum=False),
    lambda o: schedules.LambdaLR(o, lambda step: 0.9**step),
    lambda o: schedules.MultiStepLR(o, [2, 6]),
    lambda o: schedules.OneCycleLR(o, 0.01, 10_000, cycle_momentum=False),
    lambda o: schedules.ReduceLROnPlateau(o, patience=0, factor=0.9),
    lambda o: schedules.SequentialLR(o, [schedules.LinearLR(o), schedules.StepLR(o, 2, 0.9)], [5]),
]


class Remembers(nn.Module):
    """Has buffers of one kind, and the forward pass depends on them."""

    KINDS = (
        "constant",
        "moving",
        "rebound",
        "late",
        "unregistered",
        "growing",
        "expanded",
        "sparse",
        "integer",
    )

    def __init__(self, kind, persistent):
        super().__init__()
        self.kind, self.persistent = kind, persistent and kind != "growing"
        start = {
            "late": None,
            "expanded": torch.rand(1).expand(WIDTH),
            "sparse": torch.rand(WIDTH).to_sparse(),
            "integer": torch.randint(1, 9, (WIDTH,)),
        }.get(kind, torch.rand(WIDTH))
        if kind != "unregistered":
            self.register_buffer("memory", start, self.persistent)

    def forward(self, x):
        mean = x.detach().mean((0, 2, 3))
        if getattr(self, "memory", None) is None:
            self.register_buffer("memory", mean, self.persistent)
        elif self.kind == "moving":
            self.memory.lerp_(mean, 0.1)
        elif self.kind == "rebound":
            self.memory = 0.9 * self.memory + 0.1 * mean.double()
        elif self.kind == "growing":
            self.memory = torch.cat([self.memory, mean])
        elif self.kind == "integer":
            self.memory += 1
        memory = self.memory.to_dense().view(-1, WIDTH).to(x.dtype).mean(0)
        return x + memory.sin().view(WIDTH, 1, 1)


class Counts(nn.Module):
    """Has extra state, which each update changes."""

    def __init__(self):
        super().__init__()
        self.updates = 0

    def get_extra_state(self):
        return {"updates": self.updates}

    def set_extra_state(self, state):
        self.updates = state["updates"]

    def forward(self, x):
        return x + self.updates % 3


class Block(nn.Module):
    def __init__(self, chance):
        super().__init__()
        self.dtype = chance.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16])
        self.conv = nn.Conv2d(WIDTH, WIDTH, chance.choice([1, 3]), padding="same")
        kinds = chance.sample(Remembers.KINDS, 2)
        self.rest = nn.Sequential(
            chance.choice([nn.Identity(), nn.BatchNorm2d(WIDTH), nn.GroupNorm(2, WIDTH)]),
            *(Remembers(kind, chance.random() < 0.5) for kind in kinds),
            chance.choice([nn.Dropout(0.2), Counts()]),
        )
        self.conv.to(
            self.dtype,
            memory_format=chance.choice([torch.channels_last] * 2 + [None])
            or torch.contiguous_format,
        )
        self.rest[0].to(self.dtype)
        self.unused = nn.Parameter(torch.rand(3))

    def forward(self, x):
        y = self.rest[0](self.conv(x.to(self.dtype))).float()
        return self.rest[1:](y).tanh()


class Net(nn.Module):
    def __init__(self, chance):
        super().__init__()
        # The order of the parameters is not that of the backward pass.
        self.head = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block(chance) for _ in range(chance.randint(1, 3)))
        self.tail = nn.Linear(WIDTH, WIDTH)
        if chance.random() < 0.5:
            self.tail.weight = self.head.weight
        if chance.random() < 0.3:
            self.tail.bias = nn.Parameter(torch.rand(WIDTH, 2)[:, 0].clone())
        for block in self.blocks:
            block.conv.weight.requires_grad_(chance.random() < 0.8)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(self.tail(x.mean((2, 3))))


def build(case, leg):
    """The case decides the program. The leg decides its first values, and its wrappers."""
    chance, wrappers = random.Random(case), random.Random(f"{case} {leg}")
    torch.manual_seed(3 * case + leg)
    net = Net(chance)
    first_block = net.blocks[0]
    parameters = list(net.parameters())
    cut = chance.choice([len(parameters), len(parameters) // 2])
    optimizers = [
        chance.choice(OPTIMIZERS)(some, 0.01)
        for some in (parameters[:cut], parameters[cut:])
        if some
    ]
    schedulers = [chance.choice(SCHEDULERS)(each) for each in optimizers]
    state = {f"schedule{index}": each for index, each in enumerate(schedulers)}
    if chance.random() < 0.3:
        state["average"] = AveragedModel(net.head)
    toggles_at = chance.choice([2, 5, None])

    def after_update(replica):
        for scheduler in schedulers:
            plateau = isinstance(scheduler, schedules.ReduceLROnPlateau)
            scheduler.step(*[replica.metrics["loss"]] * plateau)
        for module in net.modules():
            if isinstance(module, Counts):
                module.updates += 1
        if "average" in state:
            state["average"].update_parameters(net.head)
        if replica.step == toggles_at:
            first_block.conv.weight.requires_grad ^= True

    def compiled(module):
        return torch.compile(module, backend="eager")

    for index, block in enumerate(net.blocks):
        net.blocks[index] = wrappers.choice([compiled, lambda block: block])(block)
    net.tail = wrappers.choice([checkpoint_wrapper, lambda tail: tail])(net.tail)
    model = wrappers.choice([compiled, lambda net: net])(net)
    images = torch.randn(10, WIDTH, 3, 3, generator=torch.Generator().manual_seed(case))
    return Program(
        model,
        optimizers,
        images,
        lambda batch: (model(batch) - batch[:, :, 0, 0]).square().mean(),
        chance.choice(HEALS),
        state,
        after_update,
        batches=chance.randint(1, 3),
        options={"bucket_bytes": chance.choice([64, 1 << 20]), "audit_every": 2},
    )
