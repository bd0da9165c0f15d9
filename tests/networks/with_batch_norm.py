"""Small models that use BatchNorm in the ways that real ones do."""

import torch
from torch import nn
from torch.nn import functional as F


def conv(inputs, outputs, size=3, **options):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, **options)


def head(features):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, 3))


class Block(nn.Module):
    """One ReLU module serves twice, in place."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv1, self.bn1 = conv(inputs, outputs, stride=2, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = conv(outputs, outputs, bias=False), nn.BatchNorm2d(outputs)
        self.down = nn.Sequential(conv(inputs, outputs, 1, stride=2), nn.BatchNorm2d(outputs))
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += self.down(x)
        return self.relu(y)


def resnet():
    stem = conv(2, 4), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 1, 1)
    return nn.Sequential(*stem, Block(4, 6), head(6))


class NormAct(nn.BatchNorm2d):
    def __init__(self, features, act, drop=None):
        super().__init__(features)
        self.drop, self.act = drop or nn.Identity(), act

    def forward(self, x):
        return self.act(self.drop(super().forward(x)))


def mobile():
    return nn.Sequential(
        *(conv(2, 8, 1), NormAct(8, nn.ReLU6(inplace=True))),
        *(conv(8, 8, groups=8), NormAct(8, nn.LeakyReLU(0.2))),
        *(conv(8, 4, 1, groups=2), NormAct(4, nn.PReLU(4))),
        head(4),
    )


class Dense(nn.Module):
    """Norms come before the convolutions, and the activations are functions and methods."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = conv(2, 4), head(12)
        self.norms = nn.ModuleList(nn.BatchNorm2d(n) for n in (4, 8, 12))
        self.convs = nn.ModuleList(conv(n, 4) for n in (4, 8))

    def forward(self, x):
        x = self.stem(x)
        x = torch.cat([x, self.convs[0](F.leaky_relu(self.norms[0](x), 0.2))], 1)
        x = torch.cat([x, self.convs[1](self.norms[1](x).relu_())], 1)
        return self.head(torch.relu(self.norms[2](input=x)))


class ReadTwice(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList([conv(2, 4), conv(4, 4), conv(4, 4)])
        self.norms, self.head = nn.ModuleList(nn.BatchNorm2d(4) for _ in range(3)), head(4)

    def forward(self, x):
        x = self.convs[0](x)
        x = x + F.relu(self.norms[0](x))
        x = self.norms[1](self.convs[1](x))
        x = self.norms[2](self.convs[2](x + F.relu(x)))
        F.relu(x, inplace=True)  # and the result is not used
        return self.head(2 * x)


class CalledTwice(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.again, self.last = nn.Linear(5, 6), nn.Linear(6, 6), nn.Linear(6, 3)
        self.shared, self.own = nn.BatchNorm1d(6), nn.BatchNorm1d(6, affine=False)

    def forward(self, x):
        x = F.relu(self.shared(self.first(x)))
        x = torch.tanh(self.shared(self.again(x)))
        return self.last(F.relu(self.own(self.again(x))))


class ChannelsLast(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


def sequence():
    """The second norm's channels are not the linear layer's features, although as many."""
    first = nn.Linear(5, 4), ChannelsLast(4), nn.ReLU()
    return nn.Sequential(*first, nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 3))


def signal():
    first = nn.BatchNorm1d(2), nn.Conv1d(2, 4, 3), nn.SyncBatchNorm(4), nn.ReLU()
    return nn.Sequential(*first, nn.ConvTranspose1d(4, 4, 2), nn.BatchNorm1d(4), nn.Sigmoid())


def volume():
    last = nn.Conv3d(4, 3, 3, padding=1, padding_mode="circular")
    return nn.Sequential(nn.Conv3d(2, 4, 2), nn.BatchNorm3d(4), nn.ReLU(), last)


IMAGE = (2, 6, 6)
MODELS = {
    "resnet": (resnet, IMAGE),
    "mobile": (mobile, IMAGE),
    "dense": (Dense, IMAGE),
    "read twice": (ReadTwice, IMAGE),
    "called twice": (CalledTwice, (5,)),
    "sequence": (sequence, (4, 5)),
    "signal": (signal, (2, 9)),
    "volume": (volume, (2, 4, 4, 4)),
}


def fresh(name, count=32, seed=0):
    """A model and a batch, which is far from standard."""
    torch.manual_seed(seed)
    build, shape = MODELS[name]
    return build(), 1 + 3 * torch.randn(count, *shape)


def train(model, x):
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(3):
        optimizer.zero_grad()
        (model(x) - 1).square().mean().backward()
        optimizer.step()
    return model


def trained(name):
    model, x = fresh(name)
    return train(model, x), x
