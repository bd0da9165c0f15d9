"""Writes docs/gallery.md and its pictures from the catalogue. Run it with `make gallery`.

Given some names, it draws only their pictures.
"""

import inspect
import re
import sys
from pathlib import Path

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

import ogive as og
from ogive.catalogue.lookup import _ALIASES
from ogive.formulas import GatedUnit

DOCS = Path(__file__).parents[1] / "docs"
SECTIONS = {
    "piecewise": "Lines and parabolas",
    "sigmoidal": "S-shaped functions, and x times one",
    "exponential": "Exponentials and logarithms",
    "algebraic": "Quotients and roots",
    "periodic": "Periodic functions",
    "coefficients": "Lists of coefficients",
    "surrogates": "Jumps with surrogate gradients",
    "glu": "Gated units",
    "norms": "Norms, and what replaces them",
    "simplex": "From scores to probabilities",
    "selection": "Keeping the largest",
}
NOTES = {
    "coefficients": "Pass a sequence, or an array whose first axis runs over the coefficients. "
    "The other axes broadcast against x.",
    "glu": "Call one as `(gate, value)`. All but `clamped_swiglu` also take `(x, axis=-1, "
    "gate_first=False)` on one packed array, whose first half is the value. `ogive.gated(f)` makes "
    "such a unit from any formula. The "
    "pictures have the gate on the horizontal axis, and values of 1 (dark), ½ and −1 (light).",
    "norms": "A norm's `axis` is an int, a tuple, or None for all axes, and is −1 by default. Its "
    "picture shows a row (grey) and its result.",
    "simplex": "Entries that are masked or −inf get probability 0, as does a row with no others. "
    "The pictures show a row of scores (grey) and its result.",
}
# For those whose defaults hide what they do.
SHOWN_WITH = {
    "apl": {"a": (0.5, -0.3)},
    "celu": {"alpha": 2.0},
    "clamped_swiglu": {"limit": 2.0},
    "finer": {"omega": 0.7},
    "jump_relu": {"theta": 1.0},
    "k_sparse": {"k": 3},
    "leaky_relu": {"alpha": 0.1},
    "maxout": {"pieces": 2},
    "quantize": {"low": -2, "high": 2},
    "snake_beta": {"alpha": 2.0},
    "soft_cap": {"cap": 2.0},
    "soft_exponential": {"alpha": 0.3},
    "srelu": {"a_right": 0.5},
    "swish": {"beta": 0.5},
    "threshold": {"at": 1.0, "value": -1.0},
    "tlu": {"tau": -1.0},
}
SCORES = np.array([0.2, 1.2, -0.6, 0.9, 0.5, -0.2, 1.5, 0.0])
BLUE, ORANGE = "#1f6fb4", "#e07b1a"
INTRODUCTION = """\
# Gallery

<!-- Generated from the catalogue by `make gallery`. Edit the functions' docstrings instead. -->

Every function in the catalogue, as `ogive.NAME` or `ogive.get("NAME")`. `ogive.get` ignores case
and underscores, so `"HardSwish"` and `"LeakyReLU"` need no alias. σ is the logistic function and Φ
the normal distribution function. Pictures show the value (solid) and the derivative (dashed). Kinks
are those at the defaults. A layer learns the parameters in **bold** unless told otherwise,
with one value for each channel, or one for all channels where there is a †.
"""


def section_of(f):
    return "glu" if isinstance(f, GatedUnit) else f.__module__.rpartition(".")[2]


def as_call(params):
    return ", ".join(f"{name}={value}" for name, value in params.items()).replace(str(1 / 3), "⅓")


def shows(f, x):
    """Whether the value or one of two derivatives jumps at this change of branch."""
    curves = (f, f.derivative(), f.derivative().derivative())
    return not all(abs(curve(x + 1e-9) - curve(x - 1e-9)) < 1e-6 for curve in curves)


def marked(f, parameter):
    text = f"**{parameter}**" if parameter in f.learned else parameter
    return text + "†" * (parameter in f.shared)


def facts(name):
    """The lines of a function's entry."""
    f = og.get(name)
    arguments = ["gate", "value"] if isinstance(f, GatedUnit) else inspect.signature(f).parameters
    yield f"**`{name}({', '.join(arguments)})`**"
    for paragraph in inspect.getdoc(f).split("\n\n"):
        text = re.sub(r"([|*])", r"\\\1", " ".join(paragraph.split()))
        yield re.sub(r"^(.+ \d{4}), (.+)\.$", r"\1, *\2*.", text)
    if f.defaults and section_of(f) not in ("simplex", "selection"):
        yield f"Defaults: {as_call({marked(f, p): v for p, v in f.defaults.items()})}."
    if f.is_unary and (kinks := [kink + 0 for kink in f.kinks() if shows(f, kink)]):
        yield f"Kinks: {', '.join(f'{kink:g}' for kink in kinks)}.".replace("-", "−")
    if name in _ALIASES:
        yield f"Aliases: {', '.join(f'`{alias}`' for alias in _ALIASES[name])}."
    if name in SHOWN_WITH:
        yield f"Drawn with {as_call(SHOWN_WITH[name])}."


def page():
    entries = {section: [] for section in SECTIONS}
    for name in og.names():
        row = f"| ![{name}](gallery/{name}.png) | {'<br>'.join(facts(name))} |"
        entries[section_of(og.get(name))].append(row)
    parts = [INTRODUCTION]
    for section, title in SECTIONS.items():
        parts += [f"## {title}\n", *([NOTES[section] + "\n"] if section in NOTES else [])]
        parts.append("\n".join(["| picture | function |", "| --- | --- |", *entries[section], ""]))
    return "\n".join(parts)


def draw(name, ax):
    f, params = og.get(name), SHOWN_WITH.get(name, {})
    if f.is_unary:
        limits = (-2, 8) if name == "relu6" else (-4, 4)
        og.plot(f, ax=ax, limits=limits, **params).get_legend().remove()
        for line, colour in zip(ax.lines, (BLUE, ORANGE), strict=True):
            line.set(color=colour, linewidth=1.4)
        low, high = np.clip(ax.dataLim.intervaly, -4, limits[1])
        ax.set(xlim=limits, ylim=(low - (high - low) / 20, high + (high - low) / 20))
    elif section_of(f) == "glu":
        gate = np.linspace(-4, 4, 401)
        for value, shade in ((1.0, 1), (0.5, 0.6), (-1.0, 0.3)):
            ax.plot(gate, f(gate, value, **params), color=BLUE, alpha=shade, linewidth=1.4)
        ax.set(xlim=(-4, 4))
    else:
        result = f(SCORES, **params)
        run = len(SCORES) // len(result)
        ax.bar(np.arange(len(SCORES)), SCORES, color="0.82")
        ax.bar(run * np.arange(len(result)) + (run - 1) / 2, result, width=0.4, color=BLUE)
        ax.set_xticks([])


def picture(name):
    figure = Figure(figsize=(2, 1.3), dpi=100, layout="constrained")
    ax = figure.add_subplot()
    ax.grid(color="0.92")
    ax.set_axisbelow(True)
    ax.locator_params(nbins=4)
    ax.tick_params(labelsize=7, length=0, labelcolor="0.3")
    ax.spines[:].set_visible(False)
    draw(name, ax)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB").quantize(64)


def main():
    (DOCS / "gallery").mkdir(exist_ok=True)
    for name in sys.argv[1:] or og.names():
        picture(name).save(DOCS / "gallery" / f"{name}.png", optimize=True)
    (DOCS / "gallery.md").write_text(page(), encoding="utf-8")


if __name__ == "__main__":
    main()
