"""What a probe found, as numbers, a table and a picture."""

import math
from dataclasses import dataclass
from typing import Any

from ogive._extras import needs_extra


@dataclass(frozen=True)
class LayerStats:
    """One call of one layer. The fields about the input are None unless it is a `Normalized`."""

    name: str
    kind: str
    mean: float
    std: float
    gradient: float = math.nan
    """The root mean square of the gradient in the output, or NaN if none came back."""
    input_mean: float | None = None
    input_std: float | None = None
    mean_error: float | None = None
    """The root mean square, over the input's channels, of each one's mean."""
    std_error: float | None = None
    """The same of the logarithm of each one's standard deviation."""

    def is_off(self, tolerance: float) -> bool:
        """Whether it expects a standard normal input and got something else, NaN included."""
        errors = (self.mean_error, self.std_error)
        return not all(error is None or error <= tolerance for error in errors)


@dataclass(frozen=True, repr=False)
class Report:
    """The layers in the order in which they ran."""

    layers: tuple[LayerStats, ...]
    tolerance: float

    @property
    def first_off(self) -> LayerStats | None:
        """The first normalized layer whose input is far from standard normal, if any."""
        return next((layer for layer in self.layers if layer.is_off(self.tolerance)), None)

    def __repr__(self) -> str:
        labels = [f"{layer.name} ({layer.kind})" for layer in self.layers]
        width, off = max(map(len, ["layer", *labels])), self.first_off
        lines = [f"{'layer':{width}} {'mean':>10} {'std':>10} {'gradient':>10}"]
        for label, layer in zip(labels, self.layers, strict=True):
            figures = f"{layer.mean:10.3g} {layer.std:10.3g} {layer.gradient:10.3g}"
            lines.append(f"{label:{width}} {figures}{'  <-' if layer is off else ''}")
        return "\n".join([*lines, self._verdict()])

    def plot(self, axes: Any = None) -> Any:
        """Draw the mean, the std and the gradient along the layers. Returns the three axes."""
        with needs_extra("plot"):
            from matplotlib import pyplot, ticker

        if axes is None:
            _, axes = pyplot.subplots(3, sharex=True, figsize=(7, 6), layout="constrained")
        off = self.first_off
        for ax, field in zip(axes, ("mean", "std", "gradient"), strict=True):
            values = [getattr(layer, field) for layer in self.layers]
            ax.plot(values, marker=".")
            ax.set_ylabel(field)
            if field != "mean" and any(0 < value < math.inf for value in values):
                ax.set_yscale("log", nonpositive="mask")
            if off is not None:
                ax.axvline(self.layers.index(off), color="tab:red", linestyle="--")
        if off is not None:
            axes[0].set_title(f"The input of {off.name} is far from standard normal")
        axes[-1].set_xlabel("layer, in the order of the calls")
        axes[-1].xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        return axes

    def _verdict(self) -> str:
        if (off := self.first_off) is not None:
            return (
                f"The input of {off.name} is far from standard normal: mean {off.input_mean:.3g}, "
                f"std {off.input_std:.3g}, and a typical channel is off by {off.mean_error:.2g} in "
                f"its mean and by {off.std_error:.2g} in its log std. Standardize the data, and "
                "use Unit layers and Residual before it."
            )
        if all(layer.input_std is None for layer in self.layers):
            return "The model has no normalized layer."
        return "Every normalized layer's input is close to standard normal."
