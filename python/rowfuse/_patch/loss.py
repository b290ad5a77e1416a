"""The loss as a part: Transformers' next-token loss, and `torch.nn.CrossEntropyLoss`."""

import inspect
from typing import Final

from torch import Tensor, nn

from .. import _modules
from .._core import sites
from .._core.interception import NO_KERNELS, REPLACED, is_loss_replaced
from .._core.sharding import has_kernels
from .._core.sites import SITE, Site, Unproven
from .._integrations import next_token_loss
from .._integrations.next_token_loss import ATTRIBUTE
from .._ops.cross_entropy import LossSettings, in_pytorchs_dtype, stand_in_loss

_FORWARD: Final = nn.CrossEntropyLoss.forward


def names_in_forward(module: nn.Module) -> set[str]:
    forwards = (vars(base).get("forward") for base in type(module).__mro__)
    codes = (getattr(inspect.unwrap(each), "__code__", None) for each in forwards if each)
    return {name for code in codes if code for name in code.co_names}


def find(module: nn.Module) -> str | None:
    """As `norms.find`."""
    if isinstance(module, _modules.CrossEntropyLoss):
        return None
    if isinstance(module, nn.CrossEntropyLoss):
        if type(module) is not nn.CrossEntropyLoss:
            raise Unproven("it is a subclass, and may compute another loss")
        sites.check_forward_is_the_classes(module)
        return "cross_entropy"
    if not hasattr(sites.own_class(module), ATTRIBUTE) and ATTRIBUTE not in vars(module):
        return None
    # Every model of Transformers has a `loss_function`, but many never call it.
    names = names_in_forward(module)
    if ATTRIBUTE in names:
        if reason := next_token_loss.obstacle(module):
            raise Unproven(reason)
        return "cross_entropy"
    if names.isdisjoint({"CrossEntropyLoss", "cross_entropy"}):
        return None
    raise Unproven("its forward has a loss of its own")


def swap_module(module: nn.Module) -> Site:
    defaults: dict[str, object] = {"z_loss": 0.0, "softcap": None, "inplace": False}
    return sites.become(module, CrossEntropyLoss, defaults)


class CrossEntropyLoss(_modules.CrossEntropyLoss):
    """As PyTorch's, it lets the logits change before the backward."""

    def forward(self, input: Tensor, target: Tensor, bad_target: Tensor | None = None) -> Tensor:
        site = self.__dict__[SITE]
        # Anything but a tensor is the stand-in of `torch.fx`, or an error.
        if bad_target is not None or self.inplace or not isinstance(input, Tensor):
            return super().forward(input, target, bad_target)
        is_own = nn.CrossEntropyLoss.forward is _FORWARD and not is_loss_replaced()
        if not is_own and not self.z_loss and self.softcap is None:
            site.note("loss", REPLACED)
            return nn.CrossEntropyLoss.forward(self, input, target)
        site.note("loss", "" if has_kernels(input) else NO_KERNELS)
        definition = self.reduction, self.ignore_index, self.label_smoothing, self.z_loss
        settings = LossSettings(*definition, self.softcap, self.batch_invariant, self.sm_margin)
        return in_pytorchs_dtype(stand_in_loss(input, target, self.weight, settings), input, target)
