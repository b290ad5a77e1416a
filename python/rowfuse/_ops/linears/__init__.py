"""Linears of one input as one autograd node, with their adapters and the norm or gate before them.

The backward makes the norm's or the gate's result again. The products are ours where that is
faster, with the gate in their epilogues, and PyTorch's elsewhere.
"""

from ..head import product_dtype as product_dtype
from .forward import is_attentions as is_attentions, project as project
from .plan import Adapter as Adapter, Gate as Gate, Projection as Projection
