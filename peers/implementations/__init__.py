"""How each library is called. Each is imported only when it is prepared, as it may be missing."""

from functools import partial

from ..cells import KINDS
from ..job import Implementation
from . import cudnn, flashinfer, liger, pytorch, quack, rowfuse

_NORMS = ("fwd", "bwd", "ln_fwd")

IMPLEMENTATIONS = {
    each.name: each
    for each in (
        Implementation("rowfuse", KINDS, rowfuse.public),
        Implementation("rowfuse-onepass", ["ce"], rowfuse.one_pass),
        Implementation("torch", [*_NORMS, "ce"], pytorch.eager),
        Implementation("compile", KINDS, partial(pytorch.compiled, "default")),
        Implementation(
            "compile-tuned", KINDS, partial(pytorch.compiled, "max-autotune-no-cudagraphs")
        ),
        Implementation("cudnn", [*_NORMS, "fp8"], cudnn.graph),
        Implementation("quack", [*_NORMS, "ce"], quack.public),
        Implementation("quack-onepass", ["ce"], quack.one_pass),
        Implementation("flashinfer", ["fwd", "ln_fwd", "fp8"], partial(flashinfer.norm, True)),
        Implementation("flashinfer-nopdl", ["fwd"], partial(flashinfer.norm, False)),
        Implementation("liger", [*_NORMS, "ce"], liger.triton),
        Implementation("liger-cute", _NORMS, liger.cute),
        Implementation("liger-cute-ops", ["fwd", "bwd"], liger.cute_ops),
    )
}

# These run only when they are named.
SLOW_TO_COMPILE = ("compile-tuned",)
