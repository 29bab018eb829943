"""A tiny language model, each way to divide it between ranks, and its training in one process."""

import contextlib
import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import (
    PipelineStage,
    Schedule1F1B,
    ScheduleGPipe,
    ScheduleInterleaved1F1B,
    ScheduleInterleavedZeroBubble,
)
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from lightship.torch import _random
from training import join_ranks

# Half of HIDDEN and half of WORDS are odd, so fully_shard divides their halves unevenly.
WORDS, WIDTH, HIDDEN, LENGTH, HEAD, EXPERTS = 14, 8, 10, 8, 4, 2
SEED, BATCH_SIZE, GLOBAL_BATCHES, DROPOUT, MAX_NORM = 7, 8, 3, 0.2, 0.4


@dataclass(frozen=True)
class Plan:
    """The number of ranks for each kind of parallelism, and how the data-parallel ones reduce."""

    pp: int = 1
    dp: int = 1
    cp: int = 1
    tp: int = 1
    wrapper: str | None = None
    sp: bool = False
    ep: bool = False
    schedule: type = Schedule1F1B
    # Whether the schedule divides by its micro-batches, and all stages give the weight.
    scales: bool = False

    @property
    def ranks(self):
        return self.pp * self.dp * self.cp * self.tp

    @property
    def interleaved(self):
        return self.schedule not in (Schedule1F1B, ScheduleGPipe)

    @property
    def microbatches(self):
        return 2 if self.pp > 1 else 1

    def blocks_of(self, rank):
        """For each stage on the pipeline's rank `rank`, the numbers of its blocks."""
        if self.interleaved:
            return [[rank], [rank + 2]]
        return [[rank]] if self.pp > 1 else [[0, 1]]

    @property
    def blocks(self):
        return 4 if self.interleaved else 2


PLANS = {
    "one rank": Plan(),
    "fsdp": Plan(dp=2, wrapper="fsdp"),
    "tp": Plan(tp=2),
    "tp+sp": Plan(tp=2, sp=True),
    "fsdp+tp": Plan(dp=2, tp=2, wrapper="fsdp"),
    "fsdp+tp+sp": Plan(dp=2, tp=2, wrapper="fsdp", sp=True),
    "ep": Plan(dp=2, ep=True, wrapper="fsdp"),
    "fsdp+ep": Plan(dp=4, ep=True, wrapper="fsdp"),
    "cp": Plan(cp=2, wrapper="ddp"),
    "fsdp+cp": Plan(dp=2, cp=2, wrapper="fsdp"),
    "1f1b": Plan(pp=2, scales=True),
    "fsdp+1f1b": Plan(pp=2, dp=2, wrapper="fsdp"),
    "fsdp+1f1b, scaled": Plan(pp=2, dp=2, wrapper="fsdp", scales=True),
    "tp+1f1b": Plan(pp=2, tp=2),
    "gpipe": Plan(pp=2, schedule=ScheduleGPipe),
    "interleaved": Plan(pp=2, schedule=ScheduleInterleaved1F1B, scales=True),
    "zero bubble": Plan(pp=2, schedule=ScheduleInterleavedZeroBubble, scales=True),
    "ddp+1f1b": Plan(pp=2, dp=2, wrapper="ddp", scales=True),
    "ddp": Plan(dp=2, wrapper="ddp"),
}


class Experts(nn.Module):
    """The token at position `t` goes to the expert `t % EXPERTS`."""

    group = None

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / WIDTH)

    def forward(self, x):
        routed = x.view(-1, EXPERTS, WIDTH).transpose(0, 1).contiguous()
        if self.group is None:
            routed = routed @ self.weight
        else:
            routed = all_to_all_single_autograd(routed, None, None, self.group)
            routed = routed @ self.weight.to_local()[0]
            routed = all_to_all_single_autograd(routed, None, None, self.group)
        return routed.transpose(0, 1).reshape(x.shape)


class Block(nn.Module):
    context = None

    def __init__(self, experts):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.experts = Experts() if experts else None
        self.dropout = nn.Dropout(DROPOUT)

    def forward(self, x):
        normed = self.norm1(x)
        q, k, v = (
            f(normed).unflatten(2, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        first = 0
        if self.context is not None:
            first = self.context.get_local_rank() * q.shape[2]
            k, v = (
                DTensor.from_local(part.contiguous(), self.context, [Shard(2)]).full_tensor(
                    grad_placements=[Partial()]
                )
                for part in (k, v)
            )
        future = torch.ones(q.shape[2], LENGTH, dtype=torch.bool).triu(first + 1)
        attention = (q @ k.mT).masked_fill(future, -math.inf).softmax(-1)
        x = x + self.o((attention @ v).transpose(1, 2).flatten(2))
        x = x + self.dropout(self.down(self.up(self.norm2(x)).tanh()))
        return x if self.experts is None else x + self.experts(x)


class Decoder(nn.Module):
    def __init__(self, plan, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleDict({str(n): Block(plan.ep) for n in range(plan.blocks)})
        self.head = nn.Linear(WIDTH, WORDS)
        self.double()

    def only(self, blocks):
        """Leaves one stage. Its parameters keep their names."""
        self.embedding = self.embedding if 0 in blocks else None
        self.head = self.head if len(self.blocks) - 1 in blocks else None
        self.blocks = nn.ModuleDict({str(n): self.blocks[str(n)] for n in blocks})
        return self

    def forward(self, x):
        x = x if self.embedding is None else self.embedding(x)
        for block in self.blocks.values():
            x = block(x)
        return x if self.head is None else self.head(x)


def samples():
    """Pairs of inputs and targets. Each has its own number of targets that count."""
    generator = torch.Generator().manual_seed(0)
    text = torch.randint(WORDS, (50, LENGTH + 1), generator=generator)
    ignored = torch.rand(50, LENGTH, generator=generator) < 0.4
    return list(zip(text[:, :-1], text[:, 1:].masked_fill(ignored, -100), strict=True))


def summed_loss(scores, targets):
    return functional.cross_entropy(scores.flatten(0, 1), targets.flatten(), reduction="sum")


def adamw(modules):
    """Plain parameters beside DTensors rule out the kernels that take a whole list."""
    parameters = [p for module in modules for p in module.parameters()]
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-4, foreach=False)


class Divided:
    """This rank's part of the model, and the forward and backward pass that suits it."""

    def __init__(self, plan, seed):
        join_ranks()
        self.plan = plan
        shape = plan.pp, plan.dp, plan.cp, plan.tp
        self.mesh = mesh = init_device_mesh("cpu", shape, mesh_dim_names=("pp", "dp", "cp", "tp"))
        stages = plan.blocks_of(mesh["pp"].get_local_rank())
        self.modules = [self._divide(Decoder(plan, seed).only(blocks)) for blocks in stages]
        # Only context parallelism cannot be read from the model.
        self.data_parallel = mesh["dp"] if plan.cp > 1 else None
        self.is_last = mesh["pp"].get_local_rank() == plan.pp - 1
        if plan.pp > 1:
            self._schedule = self._pipeline(stages)

    def backward(self, replica, inputs, targets):
        plan = self.plan
        if plan.pp == 1:
            part = self.mesh["cp"].get_local_rank()
            inputs, targets = inputs.chunk(plan.cp, 1)[part], targets.chunk(plan.cp, 1)[part]
            summed_loss(self.modules[0](inputs), targets).backward()
        elif self.is_last:
            self._schedule.step(target=targets)
        else:
            self._schedule.step(inputs)
        if self.is_last or plan.scales:
            replica.add_weight((targets != -100).sum())

    def named_parameters(self):
        modules = (getattr(module, "module", module) for module in self.modules)
        return [pair for module in modules for pair in module.named_parameters()]

    def _pipeline(self, blocks):
        plan, group = self.plan, self.mesh["pp"].get_group()
        stages = [
            PipelineStage(module, number, plan.blocks, torch.device("cpu"), group=group)
            for module, (number,) in zip(self.modules, blocks, strict=True)
        ]
        factor = plan.microbatches if plan.scales else 1
        options = {"loss_fn": lambda *pair: factor * summed_loss(*pair), "scale_grads": plan.scales}
        return plan.schedule(
            stages if plan.interleaved else stages[0], plan.microbatches, **options
        )

    def _divide(self, model):
        plan, mesh = self.plan, self.mesh
        if plan.tp > 1:
            parallelize_module(model, mesh["tp"], _tensor_plan(model, plan.sp))
        reducers = mesh["dp", "cp"]._flatten("dp_cp") if plan.cp > 1 else mesh["dp"]
        for block in model.blocks.values():
            block.context = mesh["cp"] if plan.cp > 1 else None
            if plan.ep:
                _spread(block.experts)
            if plan.wrapper == "fsdp" and plan.ranks > EXPERTS * plan.ep:
                fully_shard(block, mesh=reducers)
        if plan.wrapper == "fsdp":
            # With a rank for each expert there is nothing left for fully_shard to divide.
            own = {b.experts.weight for b in model.blocks.values()} if plan.ep else set()
            fully_shard(model, mesh=reducers, ignored_params=own if plan.ranks == EXPERTS else None)
        if plan.wrapper == "ddp":
            # In a pipeline PyTorch fails to rebuild DDP's buckets, which this option stops.
            options = {"find_unused_parameters": plan.pp > 1}
            return DistributedDataParallel(model, process_group=reducers.get_group(), **options)
        return model


def _tensor_plan(model, sp):
    between = Shard(1) if sp else Replicate()
    styles = {}
    for name in model.blocks:
        for layer in ("q", "k", "v", "up"):
            styles[f"blocks.{name}.{layer}"] = ColwiseParallel(input_layouts=between)
        for layer in ("o", "down"):
            styles[f"blocks.{name}.{layer}"] = RowwiseParallel(output_layouts=between)
        for layer in ("norm1", "norm2") if sp else ():
            styles[f"blocks.{name}.{layer}"] = SequenceParallel()
    if sp:
        styles["embedding"] = RowwiseParallel(input_layouts=Replicate(), output_layouts=between)
    if model.head is not None:
        styles["head"] = ColwiseParallel(input_layouts=between, output_layouts=Replicate())
    return styles


def _spread(experts):
    shape = dist.get_world_size() // EXPERTS, EXPERTS
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "ep"))
    experts.weight = nn.Parameter(distribute_tensor(experts.weight.data, mesh["ep"], [Shard(0)]))
    experts.group = mesh["ep"].get_group()
    if shape[0] > 1:
        fully_shard(experts, mesh=mesh["copies"], shard_placement_fn=lambda _: Shard(1))


class OneProcess:
    """Trains the whole model on whole batches, with no Lightship but for the seeds."""

    def __init__(self, plan):
        self.model = Decoder(plan, seed=0)
        self.optimizer = adamw([self.model])
        self.norms = []

    def train(self, plan, until):
        """Goes on to step `until`, with the dropout that the ranks of `plan` must draw."""
        data = samples()
        for step in range(len(self.norms), until):
            self.optimizer.zero_grad()
            loss = tokens = 0
            for index in range(step * GLOBAL_BATCHES, (step + 1) * GLOBAL_BATCHES):
                batch = [data[(index * BATCH_SIZE + n) % len(data)] for n in range(BATCH_SIZE)]
                inputs, targets = map(torch.stack, zip(*batch, strict=True))
                with self._dropping(_masks(plan, index)):
                    loss += summed_loss(self.model(inputs), targets)
                tokens += (targets != -100).sum()
            (loss / tokens).backward()
            gradients = [parameter.grad for parameter in self.model.parameters()]
            self.norms.append(nn.utils.get_total_norm(gradients).item())
            # torch's own clipping adds 1e-6 to the norm, which is far more than the rounding.
            for gradient in gradients:
                gradient *= min(1, MAX_NORM / self.norms[-1])
            self.optimizer.step()
        return self

    @contextlib.contextmanager
    def _dropping(self, masks):
        with contextlib.ExitStack() as hooks:
            for block, mask in zip(self.model.blocks.values(), masks, strict=True):
                hook = block.dropout.register_forward_hook(lambda _, x, __, m=mask: x[0] * m)
                hooks.enter_context(hook)
            yield


def _masks(plan, index):
    """For each block, the masks of all ranks and micro-batches, put together."""
    shape = plan.dp, plan.microbatches, -1, plan.cp, LENGTH // plan.cp, WIDTH
    masks = torch.ones(plan.blocks, BATCH_SIZE, LENGTH, WIDTH, dtype=torch.float64)
    for dp, pp, cp in torch.cartesian_prod(
        *map(torch.arange, (plan.dp, plan.pp, plan.cp))
    ).tolist():
        _random.seed_torch(SEED, "step", index, dp)
        # The interleaved schedule gives both micro-batches to a rank's first stage first.
        for blocks in plan.blocks_of(pp):
            for microbatch in range(plan.microbatches):
                if pp or cp:
                    _random.seed_torch(int(torch.randint(2**62, ())), pp, cp)
                for block in blocks:
                    part = masks[block].view(shape)[dp, microbatch, :, cp]
                    # Tensor-parallel ranks share a stream, also for their halves of a sequence.
                    halves = part.chunk(plan.tp if plan.sp else 1, 1)
                    drawn = functional.dropout(halves[0].contiguous(), DROPOUT)
                    part.copy_(torch.cat([drawn] * len(halves), 1))
    return masks
