"""A k-sparse autoencoder (Makhzani and Frey 2014) finds the directions that its data is made of.

Each sample mixes 3 of 48 hidden directions in 32 dimensions. That is more directions than
dimensions, so no linear method can tell them apart. Needs ogive[torch].
"""

import torch
from torch import nn
from torch.nn.functional import normalize

from ogive.torch import KSparse

DIMENSIONS, DIRECTIONS, ACTIVE, CODES = 32, 48, 3, 96
STEPS, BATCH = 600, 256


def samples(directions, count):
    chosen = torch.rand(count, len(directions)).topk(ACTIVE).indices
    strengths = 0.5 + torch.rand(count, ACTIVE, 1)
    return (strengths * directions[chosen]).sum(1)


def autoencoder():
    encoder, decoder = nn.Linear(DIMENSIONS, CODES), nn.Linear(CODES, DIMENSIONS, bias=False)
    with torch.no_grad():  # starting as each other's transpose keeps codes from dying unused
        decoder.weight.copy_(encoder.weight.T)
    return nn.Sequential(encoder, KSparse(ACTIVE), decoder)


def main():
    torch.manual_seed(0)
    directions = normalize(torch.randn(DIRECTIONS, DIMENSIONS))
    model = autoencoder()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in range(1, STEPS + 1):
        x = samples(directions, BATCH)
        loss = (model(x) - x).square().sum() / x.square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0:
            print(f"step {step}: {loss.item():.1%} of the signal is unexplained")

    cosines = directions @ normalize(model[-1].weight.detach(), dim=0)
    found = int((cosines.amax(1) > 0.95).sum())
    print(f"found {found} of {DIRECTIONS} directions, each with a cosine above 0.95")


if __name__ == "__main__":
    main()
