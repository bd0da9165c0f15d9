"""Trains a network that was written with BatchNorm under differential privacy, with Opacus.

Opacus refuses BatchNorm, since one sample's gradient must not depend on the others. `convert` takes
it out. Needs opacus and scikit-learn.
"""

import torch
from opacus import PrivacyEngine
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ogive.torch import convert, fold

EPSILON, DELTA = 3.0, 1e-4


def network() -> nn.Module:
    def layer(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        return [conv, nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(*layer(1, 8, 1), *layer(8, 16, 2), nn.Flatten(), nn.Linear(16 * 4 * 4, 10))


def main(epochs: int = 10) -> None:
    torch.manual_seed(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = (pixels.float().view(-1, 1, 8, 8) - 5) / 6  # from the range of 0 to 16, not the data
    train, test = torch.randperm(len(images)).split(1400)

    # The statistics stay in the model, and no noise protects them. So calibrate on public data,
    # or as here on blurred noise, and never on the private images.
    model = network()
    convert(model, nn.functional.interpolate(torch.randn(256, 1, 4, 4), 8, mode="bicubic"))

    engine = PrivacyEngine(accountant="rdp")
    private, optimizer, batches = engine.make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.Adam(model.parameters(), 0.01),
        data_loader=DataLoader(TensorDataset(images[train], labels[train]), batch_size=200),
        target_epsilon=EPSILON,
        target_delta=DELTA,
        epochs=epochs,
        max_grad_norm=1.0,
    )
    for _ in range(epochs):
        for x, y in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(private(x), y).backward()
            optimizer.step()

    deployed = fold(private.to_standard_module())
    accuracy = (deployed(images[test]).argmax(1) == labels[test]).float().mean()
    print(f"{accuracy:.0%} of the test images are right, at ε = {engine.get_epsilon(DELTA):.2f}")


if __name__ == "__main__":
    main()
