"""A spiking network that learns, through time, which of two groups of inputs fired first.

Needs ogive[torch]. Both classes have the same rates, so the neurons must remember what they saw.
"""

import torch
from torch import nn

import ogive as og

STEPS, INPUTS, NEURONS = 12, 16, 32


@og.activation
def neuron(current, potential, decay=0.9):
    """Leak, integrate, fire and reset, in one pass over memory."""
    potential = decay * potential + current
    fired = og.spike(potential - 1)
    return fired, potential - fired


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.synapses, self.readout = nn.Linear(INPUTS, NEURONS), nn.Linear(NEURONS, 2)
        self.decay_logit = nn.Parameter(torch.full([NEURONS], 2.0))

    def forward(self, spikes):
        currents, decay = self.synapses(spikes), self.decay_logit.sigmoid()
        potential, count = torch.zeros_like(currents[0]), 0
        for current in currents:
            fired, potential = neuron(current, potential, decay)
            count = count + fired
        return self.readout(count)


def batch(size):
    """Spike trains of shape (time, batch, inputs), and which half of the inputs was busy first."""
    labels = torch.randint(2, [size])
    early = torch.arange(STEPS)[:, None, None] < STEPS // 2
    in_first_group = (torch.arange(INPUTS) < INPUTS // 2) == labels[:, None]
    return torch.bernoulli(torch.where(early == in_first_group, 0.5, 0.1)), labels


def accuracy(network):
    spikes, labels = batch(1000)
    with torch.no_grad():
        return (network(spikes).argmax(1) == labels).float().mean().item()


def main():
    torch.manual_seed(0)
    network = Network()
    print(f"accuracy before training: {accuracy(network):.0%}")
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
    for _ in range(60):
        spikes, labels = batch(64)
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(spikes), labels).backward()
        optimizer.step()
    print(f"accuracy after training: {accuracy(network):.0%}")


if __name__ == "__main__":
    main()
