"""Other people's networks, with BatchNorm as they come, and the ways to take it out."""

from typing import Any

import torch
from torch import nn

from ogive.torch import convert

CLASSES = 10


def resnet() -> nn.Module:
    """timm's, with a deep stem, max pooling, three blocks and strided shortcuts."""
    from timm.models.resnet import BasicBlock, ResNet

    sizes = {"stem_width": 8, "stem_type": "deep", "channels": (16, 24, 48)}
    model = ResNet(BasicBlock, (1, 1, 1), CLASSES, in_chans=1, **sizes)
    model.layer4 = nn.Identity()
    return model


def mobilenet() -> nn.Module:
    """timm's MobileNetV2, with five blocks."""
    from timm.models.efficientnet import EfficientNet, decode_arch_def

    blocks = [["ds_r1_k3_s2_c16"], ["ir_r2_k3_s1_e3_c16"], ["ir_r2_k3_s2_e3_c24"]]
    sizes = {"num_features": 64, "in_chans": 1, "stem_size": 16}
    return EfficientNet(decode_arch_def(blocks), num_classes=CLASSES, act_layer=nn.ReLU6, **sizes)


def densenet() -> nn.Module:
    """torchvision's, with two blocks of three layers."""
    from torchvision.models import DenseNet

    model = DenseNet(8, (3, 3), num_init_features=16, bn_size=2, num_classes=CLASSES)
    model.features.conv0 = nn.Conv2d(1, 16, 7, stride=2, padding=3, bias=False)
    nn.init.kaiming_normal_(model.features.conv0.weight)
    return model


def pretrained() -> nn.Module:
    """timm's ResNet-18 from ImageNet, on images of twice the size."""
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=CLASSES, in_chans=1)
    return nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), model)


NETWORKS = {"ResNet": resnet, "MobileNet": mobilenet, "DenseNet": densenet, "ResNet-18": pretrained}


def build(
    method: str, batch: torch.Tensor, *, network: str, reset_scales: bool = False, **options: Any
) -> nn.Module:
    """`batch` is for `convert`. If its images are one row high, so are the network's windows."""
    model = NETWORKS[network]()
    for _, norm in _norms(model) if reset_scales else ():
        nn.init.ones_(norm.weight)
    if batch.shape[2] == 1:
        _flatten_windows(model)
    if method == "ogive":
        convert(model, batch)
    elif method == "GroupNorm":
        _use_group_norm(model, **options)
    elif method == "SELU":
        _use_selu(model)
    elif method == "Opacus's fixer":
        from opacus.validators import ModuleValidator

        _split_fused_norms(model)
        model = ModuleValidator.fix(model)
        _never_in_place(model)
    return model


def _flatten_windows(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.MaxPool2d | nn.AvgPool2d):
            size, padding = (
                each if isinstance(each, int) else each[1]
                for each in (layer.kernel_size, layer.padding)
            )
            layer.kernel_size, layer.padding = (1, size), (0, padding)
            if isinstance(layer, nn.Conv2d):  # one row of the same start, at the same norm
                layer.weight = nn.Parameter(layer.weight.detach()[:, :, :1] * size**0.5)


def _norms(model: nn.Module) -> list[tuple[str, Any]]:
    return [(path, m) for path, m in model.named_modules() if isinstance(m, nn.BatchNorm2d)]


def _use_group_norm(model: nn.Module, groups: int = 4) -> None:
    for path, old in _norms(model):
        new = nn.GroupNorm(groups, old.num_features)
        new.weight, new.bias = old.weight, old.bias
        model.set_submodule(path, nn.Sequential(new, getattr(old, "act", nn.Identity())))


def _use_selu(model: nn.Module) -> None:
    """No norms, and orthogonal weights with a bias."""
    for path, old in _norms(model):
        model.set_submodule(path, getattr(old, "act", nn.Identity()))
    for path, layer in list(model.named_modules()):
        if isinstance(layer, nn.ReLU | nn.ReLU6):
            model.set_submodule(path, nn.SELU())
        elif isinstance(layer, nn.Conv2d):
            for group in layer.weight.data.chunk(layer.groups):
                nn.init.orthogonal_(group)
            rows = nn.functional.normalize(layer.weight.data.flatten(1))
            layer.weight.data = rows.view_as(layer.weight)
            layer.bias = nn.Parameter(torch.zeros(layer.out_channels))


def _split_fused_norms(model: nn.Module) -> None:
    """Opacus's fixer does not know timm's norms that hold their activation."""
    for path, old in _norms(model):
        if hasattr(old, "act"):
            model.set_submodule(path, nn.Sequential(nn.BatchNorm2d(old.num_features), old.act))


def _never_in_place(model: nn.Module) -> None:
    """Behind Opacus's hooks, a model may not change a GroupNorm's output, so it gets a copy."""
    for path, layer in list(model.named_modules()):
        if isinstance(layer, nn.GroupNorm):
            model.set_submodule(path, nn.Sequential(layer, _Copy()))


class _Copy(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.clone()
