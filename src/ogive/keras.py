"""Importing this module lets Keras 3 load models that have ogive's functions as activations.

A saved model names a function and holds none of its code, as for Keras's own.
"""

from typing import Any

import keras

from ogive.catalogue import get, names
from ogive.formulas import Formula, GatedUnit
from ogive.formulas.formula import _by_handle


def describe(f: Any) -> dict[str, Any]:
    """A function's config."""
    _register(type(f))
    if f.name in names() and get(f.name) == f:
        return {"name": f.name}
    if isinstance(f, GatedUnit):
        return {"name": f.name, "gate": describe(f.formula)}
    return {"name": f.name, "digest": f._handle}


def restore(config: dict[str, Any]) -> Any:
    """The function that `describe` wrote a config for."""
    name = config["name"]
    if "gate" in config:
        return GatedUnit(restore(config["gate"]), name)
    if "digest" not in config:
        return get(name)
    if found := _by_handle.get(config["digest"]) or keras.saving.get_registered_object(name):
        return found
    raise ValueError(
        f"The model uses the formula {name}, which this program has not defined, or not in the "
        f"same way. Define it before loading, or pass custom_objects={{{name!r}: formula}}."
    )


def _register(target: Any) -> None:
    """All classes load alike, so they share one name. Keras shows it if this module is missing."""
    keras.saving.register_keras_serializable("ogive.keras", "Function")(target)


_register(Formula)
