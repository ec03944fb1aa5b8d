"""The ATen ops that are recorded as they are. Any other is decomposed into these, if it can be."""

from shardfuse.frontend.pytorch.lowering import attention_rules, math_rules, shape_rules
from shardfuse.frontend.pytorch.lowering.site import Rule
from shardfuse.frontend.pytorch.lowering.torch_calls import (
    KEPT_WHOLE,
    convolution_backward,
    through_torch,
)

RULES: dict[str, Rule] = {
    **attention_rules.RULES,
    **math_rules.RULES,
    **shape_rules.RULES,
    **dict.fromkeys(KEPT_WHOLE, through_torch),
    "convolution_backward": convolution_backward,
}
