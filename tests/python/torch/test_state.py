"""PyTorch's optimizers and schedulers come through the heal's encoding unchanged."""

import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler as schedules

from lightship import _codec
from lightship._extension import native
from lightship.torch import _pieces
from lightship.torch._model import Model
from training import losses, rows, small_model

pytestmark = pytest.mark.core

OPTIMIZERS = {
    "Adafactor": optim.Adafactor,
    "Adagrad": optim.Adagrad,
    "AdamW": optim.AdamW,
    "fused AdamW": lambda parameters: optim.AdamW(parameters, fused=True),
    "NAdam": optim.NAdam,
    "RMSprop": optim.RMSprop,
    "SGD": lambda parameters: optim.SGD(parameters, momentum=0.9),
}
SCHEDULERS = {
    "cosine": lambda o: schedules.CosineAnnealingLR(o, 10),
    "cyclic": lambda o: schedules.CyclicLR(o, 0.01, 0.1, 3),
    "lambda": lambda o: schedules.LambdaLR(o, lambda step: 0.9**step),
    "multi-step": lambda o: schedules.MultiStepLR(o, [2, 6]),
    "one cycle": lambda o: schedules.OneCycleLR(o, 0.1, 12),
    "plateau": lambda o: schedules.ReduceLROnPlateau(o, patience=5),
    "sequential": lambda o: schedules.SequentialLR(
        o, [schedules.LinearLR(o), schedules.StepLR(o, 2)], [6]
    ),
}


class Trainer:
    def __init__(self, seed, optimizer, scheduler, dtype):
        self.dtype = dtype
        self.model = small_model(seed).to(dtype)
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters())
        self.scheduler = SCHEDULERS[scheduler](self.optimizer)
        model = Model(self.model)
        self.pieces = [
            *_pieces.of_model("model", model).values(),
            _pieces.of_optimizer(self.optimizer, model),
            _pieces.of_user_state({"lr": self.scheduler})[0]["lr"],
        ]

    def train(self, steps):
        for step in steps:
            self.optimizer.zero_grad()
            losses(self.model, rows(step).to(self.dtype)).mean().backward()
            self.optimizer.step()
            plateau = isinstance(self.scheduler, schedules.ReduceLROnPlateau)
            self.scheduler.step(*[1.0] * plateau)

    def encoded(self, for_audit):
        saved = [piece.save() for piece in self.pieces]
        tree, buffers = _codec.encode(saved, "state", for_audit=for_audit)
        return tree, [bytearray(buffer.export()) for _, buffer in buffers]


@pytest.mark.parametrize(
    ("optimizer", "scheduler", "dtype"),
    [(name, "cosine", dtype) for name in OPTIMIZERS for dtype in (torch.float64, torch.bfloat16)]
    + [("SGD", name, torch.float32) for name in SCHEDULERS],
)
def test_a_joiner_goes_on_bit_for_bit(optimizer, scheduler, dtype):
    donor, joiner = (Trainer(seed, optimizer, scheduler, dtype) for seed in (0, 1))
    donor.train(range(4))
    tree, contents = donor.encoded(for_audit=False)
    received = _codec.decode(tree, [native.Buffer(content, True, False) for content in contents])
    for piece, saved in zip(joiner.pieces, received, strict=True):
        piece.load(saved)
    for content in contents:
        content[:] = bytes(len(content))  # Nothing may still point into the heal's memory.
    assert joiner.encoded(for_audit=True) == donor.encoded(for_audit=True)
    for trainer in (donor, joiner):
        trainer.train(range(4, 9))
    assert joiner.encoded(for_audit=True) == donor.encoded(for_audit=True)


class Index(int):
    """A parameter's index in an optimizer's state, which counts how often any is compared."""

    comparisons = 0
    __hash__ = int.__hash__

    def __eq__(self, other):
        Index.comparisons += 1
        return int(self) == int(other)


def test_loading_an_optimizer_does_not_compare_each_parameter_with_each():
    model = torch.nn.ParameterList(torch.ones(1) for _ in range(200))
    source, target = optim.AdamW(model.parameters()), optim.AdamW(model.parameters())
    sum(model.parameters()).backward()
    source.step()
    saved = _pieces.of_optimizer(source, Model(model)).save()
    saved["param_groups"][0]["params"] = [Index(index) for index in range(len(model))]
    Index.comparisons = 0
    _pieces.of_optimizer(target, Model(model)).load(saved)
    assert Index.comparisons <= 20 * len(model)
    torch.testing.assert_close(target.state_dict()["state"], source.state_dict()["state"])
    assert type(target.param_groups[0]["params"]) is list
