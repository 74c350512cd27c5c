"""The keys of torch's dispatcher that switch portable arithmetic on for all code in a thread.

torch itself leaves both unused.
"""

import torch

LOW = "CustomRNGKeyId"  # just above the kernels for dense tensors
HIGH = "DeferredInit"  # above autograd, for what never comes to the other: factories, and sparse tensors
LOW_KEY, HIGH_KEY = map(torch._C._dispatch_key_parse, (LOW, HIGH))
BOTH = torch._C.DispatchKeySet(LOW_KEY).add(HIGH_KEY)


def is_on() -> bool:
    included, excluded = (
        torch._C._dispatch_tls_local_include_set(),
        torch._C._dispatch_tls_local_exclude_set(),
    )
    return included.has(LOW_KEY) and not excluded.has(LOW_KEY)


def switch_off(keep_high_key: bool) -> None:
    """With `keep_high_key`, the operations that have a kernel for that key stay portable in this thread."""
    for key in [LOW_KEY] if keep_high_key else [LOW_KEY, HIGH_KEY]:
        torch._C._dispatch_tls_set_dispatch_key_included(key, False)
