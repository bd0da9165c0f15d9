"""What is trained, and the starts that each method may choose from."""

from benchmarks.training.search import Case, Start


def rival(f: str, start: str, rate: float) -> Start:
    return Start({"f": f, "start": start}, rate)


def resnet(batch: int, steps: int, rate: float) -> Case:
    normalized = [
        rival("relu", "orthogonal", 1e-2),
        rival("relu", "zero branch", 1e-2),
        rival("selu", "orthogonal", 1e-2),
    ]
    starts = {
        "BatchNorm": normalized,
        "GroupNorm": normalized,
        "SELU": [rival("selu", "orthogonal", rate), rival("selu", "zero branch", rate)],
        "ogive": [Start({"f": "relu"}, 1e-2), Start({"f": "relu", "centre": True}, 1e-2)],
    }
    return Case(f"ResNet, batch {batch}", "resnet", {}, batch, steps, starts)


def mlp(depth: int, width: int, batch: int, steps: int, starts: dict[str, list[Start]]) -> Case:
    sizes, starts = {"depth": depth, "width": width}, starts | {"ogive": [Start({}, 1e-2)]}
    return Case(f"MLP, {depth} × {width}", "mlp", sizes, batch, steps, starts)


def table(depth: int, width: int, optimizer: str, dropout: float) -> Case:
    start = Start({}, 1e-1 if optimizer == "SGD" else 3e-2)
    title = f"table, {depth} × {width}, {optimizer}, dropout {dropout:g}"
    sizes = {"depth": depth, "width": width, "dropout": dropout}
    starts = {"LayerNorm": [start], "ogive": [start]}
    return Case(title, "table", sizes, 64, 500, starts, "table", optimizer)


TABLES = [
    table(depth, width, optimizer, dropout)
    for depth, width in ((3, 96), (6, 128))
    for optimizer in ("SGD", "AdamW")
    for dropout in (0.0, 0.1)
]

# Gaussian weights and ReLU are left out: in a plain stack they lose to these.
DEEP = {
    "BatchNorm": [rival("selu", "orthogonal", 1e-4), rival("selu", "large init_norm", 3e-3)],
    "LayerNorm": [rival("selu", "orthogonal", 1e-4), rival("selu", "large init_norm", 3e-3)],
    "SELU": [rival("selu", "orthogonal", 1e-4)],
}
DEEPEST = {  # these runs are slow, so each rival keeps only the start that won at depth 100
    "BatchNorm": [rival("selu", "orthogonal", 1e-5)],
    "LayerNorm": [rival("selu", "large init_norm", 1e-3)],
    "SELU": [rival("selu", "orthogonal", 3e-6)],
}
CASES = {
    "resnet-64": resnet(batch=64, steps=900, rate=1e-2),
    "resnet-2": resnet(batch=2, steps=8000, rate=3e-3),
    "resnet-1": resnet(batch=1, steps=8000, rate=3e-3),
    "mlp-100": mlp(depth=100, width=128, batch=128, steps=800, starts=DEEP),
    "mlp-1000": mlp(depth=1000, width=64, batch=64, steps=500, starts=DEEPEST),
}
