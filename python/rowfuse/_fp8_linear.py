"""What `patch` makes of an `nn.Linear` for FP8. Pickles name this class."""

from torch import Tensor, nn

from ._core.cards import has_products
from ._core.interception import NO_KERNELS, REPLACED, is_pytorch_intact
from ._core.routing import route
from ._core.sites import SITE, Site
from ._ops import scaled
from ._ops.head import product_dtype
from ._ops.linear import linear


class Fp8Linear(nn.Linear):
    """A patched block runs it in one node with its neighbours. Other callers come here."""

    def forward(self, input: Tensor) -> Tensor:
        # A new one, as `type(module)(...)` makes, has not been patched.
        site, weight, bias = self.__dict__.get(SITE), self.weight, self.bias
        if site is not None:
            site.note("fp8", reason := _obstacle(site, input, weight, bias))
            if not reason:
                options = {"batch_invariant": site.batch_invariant, "sm_margin": site.sm_margin}
                return linear(input, weight, bias, fp8=True, **options)
        return nn.functional.linear(input, weight, bias)


def _obstacle(site: Site, input: Tensor, weight: Tensor, bias: Tensor | None) -> str:
    if not is_pytorch_intact():
        return REPLACED
    if not isinstance(input, Tensor):
        return NO_KERNELS
    if not has_products(input):
        return scaled.NO_FP8
    if route(input, weight, bias) == "torch" or weight.dim() != 2:
        return NO_KERNELS
    outputs, inputs = weight.shape
    rows = scaled.USUAL_TOKENS if site.batch_invariant else input.numel() // max(inputs, 1)
    return scaled.obstacle(input, product_dtype(input), (rows, outputs, inputs))
