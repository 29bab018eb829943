"""A tensor comes through the codec with its strides and its class."""

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from cluster import wait
from exact import Program, assert_identical, be_donor, be_successor
from lightship import StateError, _codec
from lightship.torch import _pieces
from lightship.torch._model import Model
from random_programs import Tagged

pytestmark = pytest.mark.core


def flattened(value, **options):
    tree, buffers = _codec.encode(value, "state", **options)
    return tree, [buffer for _, buffer in buffers]


def through(value):
    return _codec.decode(*flattened(value))


def numbers(*shape):
    return torch.arange(float(torch.Size(shape).numel())).reshape(shape)


def test_strides_classes_and_sparse_layouts_stay():
    tagged = numbers(2, 3).t().as_subclass(Tagged)
    tagged.scale = 0.5
    for tensor in [
        numbers(2, 3, 4, 5).to(memory_format=torch.channels_last),
        numbers(2, 3, 1, 1).to(memory_format=torch.channels_last),
        numbers(2, 3, 4, 5, 6).to(memory_format=torch.channels_last_3d),
        numbers(2, 3, 4).permute(1, 2, 0),
        nn.Parameter(numbers(2, 3).t()),
        numbers(2, 3).to_sparse(),
        numbers(2, 3).to_sparse_csc(),
        TwoTensor(numbers(2, 3).t(), numbers(2, 3).t() + 1),
        tagged,
    ]:
        assert_identical(through(tensor), tensor, "")
        assert through(tensor).requires_grad == tensor.requires_grad
    assert through(tagged).scale == 0.5
    assert through(numbers(4, 6).t()[::2]).stride() == (1, 3)


def test_an_audit_sees_only_the_elements():
    plain = numbers(2, 3, 4, 5)
    hashed = set()
    for tensor in (plain, nn.Parameter(plain.to(memory_format=torch.channels_last))):
        tree, buffers = flattened(tensor, for_audit=True)
        hashed.add((tree, *(bytes(buffer.export()) for buffer in buffers)))
    assert len(hashed) == 1 and tree == flattened(plain)[0]


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        (b"1,3]", b"1,3000000000]", "strides"),
        (b'torch.Tensor",["dict', b'os.system",["dict', "unknown here"),
    ],
)
def test_details_that_do_not_fit_are_refused(old, new, why):
    tree, buffers = flattened(numbers(2, 3).t())
    assert old in tree
    with pytest.raises(StateError, match=why):
        _codec.decode(tree.replace(old, new), buffers)


@pytest.mark.parametrize("saved_as", [torch.contiguous_format, torch.channels_last])
def test_a_fused_optimizers_state_follows_a_model_that_has_another_format_now(saved_as):
    loaded_as = ({torch.contiguous_format, torch.channels_last} - {saved_as}).pop()
    models = [nn.Conv2d(3, 2, 2).to(memory_format=each) for each in (saved_as, loaded_as)]
    optimizers = [torch.optim.AdamW(model.parameters(), fused=True) for model in models]
    models[0](numbers(1, 3, 3, 3)).sum().backward()
    optimizers[0].step()
    saver, loader = (
        _pieces.of_optimizer(o, Model(m)) for o, m in zip(optimizers, models, strict=True)
    )
    loader.load(through(saver.save()))
    before, after = (o.state[m.weight]["exp_avg"] for o, m in zip(optimizers, models, strict=True))
    assert torch.equal(after, before) and after.stride() == models[1].weight.stride()


def with_few_bits(leg, name):
    import torchao.optim

    torch.manual_seed(leg)
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
    frozen = torch.rand(64)
    model.register_parameter("two", nn.Parameter(TwoTensor(frozen, frozen + 1), False))
    optimizer = getattr(torchao.optim, name)(model.parameters(), lr=0.01)
    data = torch.randn(9, 64, generator=torch.Generator().manual_seed(0))
    return Program(
        model, [optimizer], data, lambda x: model(x + model.two.b).square().mean(), "overlapped"
    )


def run_with_few_bits(donor):
    torch.compiler.set_stance("force_eager")
    for name in ("AdamW8bit", "AdamW4bit", "AdamWFp8"):
        (be_donor if donor else be_successor)(name, lambda leg, name=name: with_few_bits(leg, name))


def test_torchaos_optimizers_heal_and_resume_exactly(cluster):
    wait([cluster.start(run_with_few_bits, index, donor=index == 0) for index in range(2)])
