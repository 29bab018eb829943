"""Pretrained models through a heal and a resume. `scripts/acceptance real-models` runs this."""

from functools import partial

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import CosineAnnealingLR

import exact
from cluster import wait


def resnet(leg, heal):
    import timm

    torch.manual_seed(leg)
    # Only the first leg has the pretrained weights and statistics.
    model = timm.create_model("resnet18.a1_in1k", pretrained=leg == exact.FIRST, drop_path_rate=0.1)
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    images = torch.randn(30, 3, 64, 64, generator=torch.Generator().manual_seed(0))

    def loss(batch):
        inputs, labels = batch
        return cross_entropy(model(inputs.to(memory_format=torch.channels_last)), labels)

    return scheduled(model, optimizer, list(zip(images, range(30), strict=True)), loss, heal)


def gpt2_with_lora(leg, heal):
    import peft
    import transformers

    name = "distilbert/distilgpt2"
    torch.manual_seed(leg)
    base = transformers.AutoModelForCausalLM.from_pretrained(name)
    lora = peft.LoraConfig(r=8, lora_dropout=0.1, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(base, lora).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    text = " ".join(f"{n} and {n} make {2 * n}." for n in range(200))
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text).input_ids[:960])
    rows = tokens.view(-1, 32)
    return scheduled(model, optimizer, rows, lambda ids: model(ids, labels=ids).loss, heal)


def scheduled(model, optimizer, dataset, loss, heal):
    scheduler = CosineAnnealingLR(optimizer, 100)
    state = {"scheduler": scheduler}
    return exact.Program(
        model, [optimizer], dataset, loss, heal, state, lambda _: scheduler.step(), batches=2
    )


def play(role, model, heal):
    getattr(exact, role)(model, partial(globals()[model], heal=heal))


@pytest.mark.timeout(900)
@pytest.mark.parametrize("heal", exact.HEALS)
@pytest.mark.parametrize("model", ["resnet", "gpt2_with_lora"])
def test_a_heal_and_a_resume_change_nothing(cluster, model, heal):
    roles = enumerate(["be_donor", "be_successor"])
    wait([cluster.start(play, index, role=role, model=model, heal=heal) for index, role in roles])
