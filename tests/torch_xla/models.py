"""Code that the hosts and the plain reference both run."""

MODELS = """
import os, time, numpy as np, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(12, 30), nn.Linear(30, 12)
    def forward(self, x):
        return x + self.down(torch.tanh(self.up(x))), None

class Net(nn.Module):
    _no_split_modules = ["Block"]
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.blocks, self.head = nn.Embedding(23, 12), nn.ModuleList([Block(), Block()]), nn.Linear(12, 23, bias=False)
        self.head.weight = self.embed.weight
    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)[0]
        return {"logits": self.head(x)}

tokens = torch.randint(23, (16 * 4 + 3,), generator=torch.Generator().manual_seed(1))
data = TensorDataset(tokens, (tokens * 7 + 1) % 23)
def loss_of(model, batch): return nn.functional.cross_entropy(model(batch[0])["logits"], batch[1])
def sgd(model): return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
"""
HOSTS = """
import torch_xla, torch_xla.core.xla_model as xm, torch_xla.runtime as xr, torch_xla.distributed.spmd as xs
rank, ranks = tpunb.rank(), tpunb.world_size()
loader = DataLoader(data, batch_size=16 // ranks)
def train_step(model, optimizer, batch):
    optimizer.zero_grad()
    (loss := loss_of(model, batch)).backward()
    xm.optimizer_step(optimizer)
    return loss
"""


def reference(steps=4, optimizer="sgd(model)"):
    """The losses and the weights of plain torch in one process, and the code's namespace."""
    exec(MODELS, scope := {})
    model, losses = scope["Net"](), []
    optimizer = eval(optimizer, scope | {"model": model})
    for _, batch in zip(range(steps), scope["DataLoader"](scope["data"], batch_size=16)):
        optimizer.zero_grad()
        (loss := scope["loss_of"](model, batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, model.state_dict(), scope


def mean_by_step(run, name="loss"):
    steps = sorted({row["step"] for row in run.metrics if name in row})
    values = [[row[name] for row in run.metrics if row["step"] == step and name in row] for step in steps]
    return [sum(group) / len(group) for group in values]
