"""The modules around the norms as parts: gated MLPs, attention, and layers with residual adds."""

from typing import Final

from ..part import Part
from . import attention, layer, mlp
from .swapped import part_for

PARTS: Final[dict[str, Part]] = {
    form.name: part_for(form) for form in (mlp.FORM, attention.FORM, layer.FORM)
}
