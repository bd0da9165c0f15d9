"""Compile a kernel of every kind for sm_90, and print what the test checks about each as JSON."""

import json
import re

from triton.backends.compiler import GPUTarget

import ogive as og
from ogive.targets import handover
from ogive.targets.geometry import NUMBER, dense
from ogive.targets.gpu.launch import compile_kernel
from ogive.targets.gpu.plan import Plan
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
    "flat": (formula(og.gelu), [array(2**24)]),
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
}

if __name__ == "__main__":
    report = {}
    for name, (program, inputs) in CASES.items():
        steps = Plan(program, inputs).steps
        code = [compile_kernel(step.kernel, GPUTarget("cuda", 90, 32)).asm["ptx"] for step in steps]
        report[name] = {
            "launches": len(steps),
            "wide_stores": any(re.search(r"st\.global\.(v4\.b32|v2\.b64)", ptx) for ptx in code),
            "atomics": any(re.search(r"\b(atom|red)\.global", ptx) for ptx in code),
        }
    print(json.dumps(report))
