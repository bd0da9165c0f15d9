"""Compile a kernel of every kind for sm_90, and print what the test checks about each as JSON."""

import json
import re
import sys

from triton.backends.compiler import GPUTarget

import ogive as og
from ogive.targets import handover
from ogive.targets.geometry import NUMBER, dense
from ogive.targets.gpu.launch import compile_kernel
from ogive.targets.gpu.plan import Plan, RememberingPlan
from tests.catalogue import subjects
from tests.catalogue.subjects import WITHOUT_LISTS
from tests.engine.row_programs import norm


def array(*shape, dtype="float32"):
    return dense(dtype, shape, range(len(shape)))


def backward(program, *inputs):
    (output,) = Plan(program, inputs).outputs
    return program.vjp(tuple(each is not NUMBER for each in inputs)), [*inputs, output]


def formula(f, *names):
    return f._family.program(names)


def halves(name, program, x):
    split = handover.choose(program, (True,), [x])
    outputs = Plan(split.forward, [x]).outputs
    return {
        f"{name}, keeping": (split.forward, [x]),
        f"{name}, on kept": (split.backward, [x, *outputs]),
    }


CASES = {
    **halves("relu", formula(og.relu), array(2**24)),
    "flat": (formula(og.gelu), [array(2**24, dtype="bfloat16")]),
    "half": backward(formula(og.snake, "alpha"), array(2**24, dtype="bfloat16"), NUMBER),
    "double": (formula(og.mish), [array(2**24, dtype="float64")]),
    "huge": backward(formula(og.prelu, "alpha"), array(2**32, dtype="float16"), array()),
    "rows": backward(
        formula(og.normalized(og.selu), "bias", "scale"), array(2**16, 256), array(256), array(256)
    ),
    "images": backward(
        formula(og.normalized(og.hard_swish), "bias"), array(64, 64, 56, 56), array(64, 1, 1)
    ),
    "packed": backward(
        og.swiglu._packed.program(((), False, 1)), dense("float32", (64, 4096, 2), [0, 2, 1])
    ),
    "norm": (
        norm._along.program((("weight", "bias"), 0, ())).vjp((True,) * 3, (True, False)),
        [array(4096, 768), array(768), array(768), array(4096, 768)],
    ),
    "entmax15": backward(og.entmax15._along.program(((), 0, ())), array(4096, 1000)),
    "k_sparse": (og.k_sparse._along.program((("k",), 0, (1,))), [array(4096, 512), NUMBER]),
    "vocabulary": (og.log_softmax._along.program(((), 0, ())), [array(64, 2**17)]),
    "columns": backward(
        og.rms_norm._along.program((("weight",), 0, ())),
        dense("float32", (64, 2**15), [1, 0]),
        array(2**15),
    ),
    "two outputs": (
        formula(og.activation(lambda a, b: (a % b, og.math.floor(a) * og.math.round(b)))),
        [array(2**24), array(2**24)],
    ),
    "inference": (formula(og.normalized(og.relu), "bias"), [array(2**16, 256), array(256)]),
}


def catalogue():
    """The backward pass of every function, and of each along an axis on short and on long rows."""
    cases = {"inference": (formula(og.normalized(og.silu), "bias"), CASES["inference"][1])}
    for name in og.names():
        f = og.get(name)
        if name in WITHOUT_LISTS:
            cases[name] = backward(formula(subjects.formula(name)), array(2**24, dtype="bfloat16"))
        elif hasattr(f, "_along") and name != "k_sparse":
            for length in 1024, 50257:
                program, x = f._along.program(((), 0, ())), array(64, length, dtype="float16")
                cases[f"{name} {length}"] = backward(program, x)
    return cases | {"k_sparse": (CASES["k_sparse"][0], [array(8, 2**16), NUMBER])}


def instructions(kernel, sass):
    """For each element, on the way to the last exit."""
    found = re.findall(r"\t(?:@!?U?P\d )?([A-Z][\w.]+)", sass[: sass.rindex("EXIT")])
    return len(found) * 32 * kernel.warps / kernel.levels[-1].block


if __name__ == "__main__":
    report = {}
    for name, (program, inputs) in (catalogue() if sys.argv[1:] else CASES).items():
        steps = (RememberingPlan if name == "inference" else Plan)(program, inputs).steps
        built = [compile_kernel(step.kernel, GPUTarget("cuda", 90, 32)) for step in steps]
        code = "".join(each.asm["ptx"] for each in built)
        report[name] = {
            "launches": len(steps),
            "wide_stores": bool(re.search(r"st\.global\.(v4\.b32|v2\.b64)", code)),
            "atomics": bool(re.search(r"\b(atom|red)\.global", code)),
        }
        if name in ("flat", "gelu"):
            report[name]["instructions"] = instructions(steps[0].kernel, built[0].asm["sass"])
    print(json.dumps(report))
