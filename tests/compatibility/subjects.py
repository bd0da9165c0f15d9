"""What the fixtures hold. Add to it freely, but what a release has stored is never rewritten."""

import jax
import torch
from flax import nnx
from torch import nn

import ogive as og
import ogive.equinox as oe
import ogive.flax as of
import ogive.linen as ol
import ogive.torch as ot
from tests.compatibility.observe import sample

ROWS = (3, 4)


def own_formulas():
    @og.activation(learned=["knee"], domains={"knee": (0.01, og.math.inf)})
    def root(x, knee=0.8):
        return og.math.sqrt(knee * x) if x > knee else x

    @og.activation
    def hinges(x, slopes=(0.5, 0.25)):
        return sum(slope * og.math.max(x - j, 0) for j, slope in enumerate(slopes))

    @og.activation(derivative=lambda x, sharpness: og.sigmoid.derivative()(sharpness * x))
    def spike(x, sharpness=4.0):
        return 1 if x >= 0 else 0

    @og.activation(derivative={"x": lambda x, output, a: a * output, "a": lambda x: x})
    def growth(x, a=0.5):
        return og.math.exp(a * x)

    @og.activation(derivative=lambda x: og.math.tanh(x) ** 2, smooth=True)
    def shrink(x):
        return x - og.math.tanh(x)

    @og.activation
    def whole_catalogue(x):
        """Holds the graph of every elementwise function, and so every kind of node in them."""
        functions = (og.get(name) for name in og.names() if name != "inv_softplus")
        return og.inv_softplus(abs(x)) + sum(f(x) for f in functions if isinstance(f, og.Formula))

    @og.activation
    def powers(x, p=1.5):
        return abs(x) ** p + 2**x + x**3 + og.math.erf(x) + og.math.log1p(x * x) + og.math.cos(x)

    @og.activation
    def calls_normalized(x, shift=0.3):
        return og.normalized(root)(x, bias=shift) + og.normalized("relu")(x, bias=shift)

    functions = (root, hinges, spike, growth, shrink, whole_catalogue, powers, calls_normalized)
    return {f.name: f for f in functions}


def functions():
    own = own_formulas()
    names = ("gelu", "prelu", "rational", "swiglu", "softmax", "sparsemax")
    return {
        **{name: og.get(name) for name in names},
        **own,
        "gelu_10": og.get("gelu_10"),
        "primitive": og.math.erf,
        "gated": og.gated("swish"),
        "gated_own": og.gated(own["root"]),
        "derivative": og.snake.derivative("alpha"),
        "derivative_own": own["root"].derivative(),
        "closed_form": og.normalized("relu"),
        "quadrature": og.normalized("silu"),
        "blocked": og.normalized(own["root"], 0.01, norm_grad_block=True),
        "derivative_of_closed_form": og.normalized("relu").derivative("bias"),
        "derivative_of_quadrature": og.normalized("silu").derivative("scale"),
    }


def trainable():
    """The models whose state dicts are stored, together with Adam's state."""
    torch.manual_seed(0)
    return {
        "mlp": ot.MLP(4, 2, 4, 2),
        "layers": nn.Sequential(
            ot.UnitLinear(4, 4, bias=True),
            ot.Activation("xielu", 4),
            ot.Activation("elu", 4, alpha=[0.5, 1.0, 1.5, 2.0]),
            ot.Residual(nn.Sequential(ot.Normalized("prelu", 4), ot.UnitLinear(4, 4))),
            ot.Gated("swish", 2, learn=True),
        ),
        "swapped": _swapped(nn.Linear(4, 4), nn.PReLU(4), nn.Linear(4, 2), nn.GELU()),
    }


def _swapped(*layers):
    model = nn.Sequential(*layers)
    ot.swap(model)
    return model


class _Calls(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.root = ot.BiasReluNorm(4), own_formulas()["root"]

    def forward(self, x):
        return og.gelu(self.layer(x)) + self.root(x, knee=0.5) + og.normalized("silu")(x, bias=0.2)


def torch_modules():
    torch.manual_seed(0)
    root = own_formulas()["root"]
    on_rows = {
        "Activation": ot.Activation("leaky_relu", alpha=0.2),
        "Activation_own": ot.Activation(root, 4),
        "Activation_lists": ot.Activation("apl", 4, a=[0.1, 0.2, 0.3], b=[0.0, 0.5, 1.0]),
        "Gated": ot.Gated("swish", 2, learn=True, gate_first=True),
        "Normalized": ot.Normalized("silu", 4, depth=8),
        "lambda": ot.BiasReluNorm(4, bias_init=lambda tensor: tensor.fill_(0.25)),
        "BiasSELUNorm": ot.BiasSELUNorm(4, bias_init=nn.init.normal_),
        "Maxout": ot.Maxout(2),
        "KSparse": ot.KSparse(2),
        "RReLU": ot.RReLU().eval(),
        "UnitLinear": ot.UnitLinear(4, 3, centre=True, init_norm=2.0),
        "swapped_in_place": _swapped(
            *(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4), nn.RReLU(inplace=True)),
            *(nn.Softplus(2), nn.GLU(), nn.Tanh()),
        ).eval(),
        "fx_calls": torch.fx.symbolic_trace(_Calls()),
        "fx_network": torch.fx.symbolic_trace(nn.Sequential(ot.Residual(ot.UnitLinear(4, 4)))),
        **trainable(),
    }
    nn.init.normal_(on_rows["mlp"].head.weight)
    return {name: (module, ROWS) for name, module in on_rows.items()} | {
        "UnitConv1d": (ot.UnitConv1d(2, 2, 2, bias=True), (1, 2, 3)),
        "UnitConv2d": (ot.UnitConv2d(2, 2, 2, 1, 1, padding_mode="reflect"), (1, 2, 2, 2)),
        "UnitConv3d": (ot.UnitConv3d(2, 2, 2, groups=2), (1, 2, 2, 2, 2)),
    }


def jax_modules():
    root, rngs, key = own_formulas()["root"], nnx.Rngs(0), jax.random.key(0)
    mlp = of.MLP(4, 2, 4, 2, f="relu", rngs=rngs)
    mlp.head.kernel[...] = sample((4, 2))
    layers = (of.Activation(root, 4), of.BiasReluNorm(4, bias_init=0.3), of.KSparse(3))
    linen = ol.Normalized("prelu", alpha=0.1)
    return {
        "nnx_layers": (nnx.Sequential(*layers, of.Gated("swish", 2, learn=True)), ROWS),
        "nnx_mlp": (mlp, ROWS),
        "nnx_conv": (of.Residual(of.UnitConv1d(2, 2, 2, centre=True, rngs=rngs)), (1, 3, 2)),
        "linen": ((linen, linen.init(key, sample(ROWS))), ROWS),
        "equinox": (oe.Normalized("prelu", 4, bias_init=0.3), (4,)),
        "equinox_own": (oe.Gated(root, 2), (4,)),
    }


def pickled():
    """Each object that is pickled whole, with the shape of its input."""
    return {name: (f, ROWS) for name, f in functions().items()} | torch_modules() | jax_modules()
