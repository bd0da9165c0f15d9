"""What every adapter says about input that it cannot take."""

from __future__ import annotations


def unsupported_dtype(dtype: object) -> TypeError:
    cure = (
        "Activations are real functions: pass x.real or abs(x)"
        if "complex" in str(dtype)
        else "Pass numbers, or convert the array to float16, bfloat16, float32 or float64"
    )
    return TypeError(f"ogive cannot compute with values of type {dtype}. {cure}.")


def mixed_libraries(value: object, library: str) -> TypeError:
    kind = f"{type(value).__module__}.{type(value).__name__}"
    return TypeError(
        f"a {kind} cannot be used with {library} arrays. Convert it to {library} first."
    )
