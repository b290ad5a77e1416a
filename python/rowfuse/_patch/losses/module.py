"""What stands in for `torch.nn.CrossEntropyLoss`."""

from torch import Tensor

from ... import _modules
from ..._ops.cross_entropy import LossSettings, in_pytorchs_dtype, stand_in_loss


class CrossEntropyLoss(_modules.CrossEntropyLoss):
    """As PyTorch's, it stops at a bad label, and lets the logits change before the backward."""

    def forward(self, input: Tensor, target: Tensor, bad_target: Tensor | None = None) -> Tensor:
        # Anything but a tensor is the stand-in of `torch.fx`, or an error.
        if bad_target is not None or self.inplace or not isinstance(input, Tensor):
            return super().forward(input, target, bad_target)
        settings = LossSettings(
            self.reduction,
            self.ignore_index,
            self.label_smoothing,
            self.z_loss,
            self.softcap,
            self.batch_invariant,
            self.sm_margin,
        )
        return in_pytorchs_dtype(stand_in_loss(input, target, self.weight, settings), input, target)
