"""Compile every kernel, and report the fast-math flags, floating-point functions and closures in its code."""

import gc
import inspect
import json
import re

from mnistlab.config.compose import compose
from mnistlab.config.flags import Request
from mnistlab.config.groups import options
from mnistlab.numerics import general  # noqa: F401
from mnistlab.numerics.kernels import curves, formulas, reduction, strided, update
from mnistlab.numerics.runtime.threads import Kernel
from mnistlab.training import optimizers, trainer  # noqa: F401 - the trainer imports every kernel

for name in ("exponential", "logarithm", "cosine", "sigmoid", "tanh", "silu", "gelu", "gelu_tanh"):
    curves._curve_kernel(getattr(curves, name), False)
for name in ("sine", "arctangent", "exponential_less_one", "logarithm_of_one_more", "inverse_error_function"):
    curves._curve_kernel(getattr(curves, name), True)
curves._curve_kernel(curves.error_function, False)
for _, formula in inspect.getmembers(formulas, inspect.isfunction):
    strided._kernel(formula)
for outputs in ((True, False), (False, True), (True, True)):
    reduction._kernel(*outputs)
for name in options("optimizer"):
    settings = compose(Request("mlp", "mnist", [f"optimizer={name}"])).config.optimizer
    chosen = optimizers.prescribe(settings, 1, 1)
    update._update_kernel(chosen.rule, settings.slots, len(chosen.coefficients))

kernels = [each for each in gc.get_objects() if type(each) is Kernel]
code = "\n".join(text for kernel in kernels for text in kernel.launch.inspect_llvm().values())
flags = re.findall(
    r"\b(?:f(?:add|sub|mul|div|cmp|neg)|call) (fast|reassoc|contract|arcp|afn|nnan|ninf|nsz)\b", code
)
flags += re.findall(r"= (frem) ", code)
declared = re.findall(r"^declare (.*)@\"?([\w.]+)\"?\((.*)\)", code, re.MULTILINE)
functions = {
    re.sub(r"\.v?\d*f(32|64).*", "", name)
    for result, name, parameters in declared
    if re.search(r"\b(float|double)\b", result + parameters)
    and not name.startswith("Py")  # Py unboxes arguments
}
closures = re.findall(r"call .*@(\w+locals\w+)", code)
found = {"flags": flags, "float_functions": functions, "closures": closures}
print(json.dumps({"kernels": len(kernels), **{name: sorted(set(each)) for name, each in found.items()}}))
