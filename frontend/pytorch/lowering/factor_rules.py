"""Along which axes an op that torch runs may take shards. docs/pytorch.md gives the notation."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from shardfuse.errors import OptionError
from shardfuse.frontend.pytorch.graph.nodes import Node, name_of
from shardfuse.frontend.pytorch.torch_private import schema_of
from shardfuse.ir.extent import Shape
from shardfuse.ir.graph.tensor_view import TensorView, tensors
from shardfuse.runtime.torch_private import tree_leaves

# A factor for each axis of each tensor operand, then each result; None where it must be whole.
Labels = list[list[Hashable]]

_TERM = re.compile(r"\.\.\.[a-zA-Z_]*|[a-zA-Z_]*\*?")
_POOLS = ("avg_pool{}d", "_adaptive_avg_pool{}d")
_POOLS_WITH_INDICES = ("max_pool{}d_with_indices", "adaptive_max_pool{}d")
_PADS = ("reflection_pad{}d", "replication_pad{}d")
_MATRICES = {
    "linalg_cholesky_ex linalg_inv_ex": "M->M,...",
    "linalg_lu_factor_ex": "M->M,V,...",
    "linalg_matrix_exp cholesky cholesky_inverse": "M->M",
    "linalg_solve_triangular cholesky_solve": "M,M->M",
    "linalg_lu_solve": "M,V,M->M",
    "_linalg_solve_ex": "M,M->M,M,V,...",
    "_linalg_det": "M->...,M,V",
    "_linalg_slogdet": "M->...,...,M,V",
    "_linalg_eigh linalg_eig": "M->V,M",
    "_linalg_svd": "M->M,V,M",
    "linalg_qr": "M->M,M",
    "lu_unpack": "M,V->M,M,M",
    "linalg_lu": "M->M,M,M",
    "linalg_householder_product": "M,V->M",
    "_cdist_forward": "M,M->M",
    "_cdist_backward": "M,M,M,M->M",
}


def _over_trailing_axes(names: Sequence[str], operands: int, results: int) -> dict[str, str]:
    return {
        name.format(count): f"{','.join([term] * operands)}->{','.join([term] * results)}"
        for name in names
        for count in (1, 2, 3)
        if (term := "..." + "_" * count)
    }


FACTOR_RULES: dict[str, str] = {
    "convolution": "b*,*,*->b*",
    "convolution_backward": "b*,b*,*->b*,*,*",
    "grid_sampler_2d_backward": "b*,b*,b*->b*,b*",
    "grid_sampler_3d": "b*,b*->b*",
    "grid_sampler_3d_backward": "b*,b*,b*->b*,b*",
    **dict.fromkeys(("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"), "bc__->bc__"),
    "fractional_max_pool2d": "bc__,bc_->bc__,bc__",
    "fractional_max_pool2d_backward": "bc__,bc__,bc__->bc__",
    "_conj": "...->...",
    "view_as_real": "...->..._",
    "view_as_complex": "..._->...",
    **_over_trailing_axes(_POOLS, 1, 1),
    **_over_trailing_axes(_POOLS_WITH_INDICES, 1, 2),
    **_over_trailing_axes([f"{name}_backward" for name in (*_POOLS, *_PADS)], 2, 1),
    **_over_trailing_axes([f"{name}_backward" for name in _POOLS_WITH_INDICES], 3, 1),
    **{
        name: rule.replace("M", "...__").replace("V", "..._")
        for names, rule in _MATRICES.items()
        for name in names.split()
    },
}
# These work along the axes that their `dim` names.
_ALONG_DIM = (
    *("_fft_c2c", "_fft_c2r", "_fft_r2c", "cummax", "cummin", "logcumsumexp"),
    *("kthvalue", "median", "nanmedian", "mode", "scatter", "scatter_reduce"),
)


def register_factors(op: Any, rule: str) -> None:
    """Lets a `torch.library` op run on shards. The op may be given by name, as "mine::scaled"."""
    name = re.sub(r"<CustomOpDef\((.*)\)>", r"\1", str(op)).replace("::", ".")
    space, _, rest = name.partition(".")
    packet = getattr(getattr(torch.ops, space), rest.partition(".")[0], None) if rest else None
    if packet is None:
        raise OptionError(f"{op!r} is no op of torch.library; give one, or its name")
    schema = schema_of(getattr(packet, packet.overloads()[0]))
    given, made = _terms(rule)
    counts = len(_tensor_arguments(schema)), len(schema.returns)
    if (len(given), len(made)) != counts or not all(map(_is_term, [*given, *made])):
        raise OptionError(
            f"{rule!r} is no factor rule for {schema}; give a term such as 'ab_', '..._' or 'b*' "
            f"for each of its {counts[0]} tensors, then '->' and one for each of its {counts[1]} "
            "results"
        )
    known, kept = (
        [set(term.replace("...", ".")) - set("_*") for term in terms] for terms in (given, made)
    )
    factors = set[str]().union(*known)
    if any(not own <= factors or (made[1:] and own != factors) for own in kept):
        raise OptionError(
            f"in {rule!r}, a result has a letter that no operand has, or one of several results "
            "lacks a letter; write _ for an axis that must be whole"
        )
    FACTOR_RULES[name_of(getattr(packet, packet.overloads()[0]))] = rule


def labels_of(node: Node, arguments: Mapping[str, Any], shapes: Sequence[Shape]) -> Labels | None:
    """`arguments` are by name, and `shapes` are the results'. None if no rule fits this call."""
    given = [(name, x) for name, own in arguments.items() for x in tensors(tree_leaves(own))]
    if node.is_random or node.seed or node.is_effect:
        return None
    if torch.Tag.pointwise in node.op.tags:
        return [list(range(-len(x), 0)) for x in (*(x.extents for _, x in given), *shapes)]
    if node.name in _ALONG_DIM:
        return _along_dim(node, arguments, [x for _, x in given], shapes)
    if node.name == "histc" and _has_fixed_bins(arguments):
        return [list(range(given[0][1].ndim)), [None]]
    if node.name not in FACTOR_RULES:
        return None
    before, after = _terms(FACTOR_RULES[node.name])
    names = _tensor_arguments(schema_of(node.op))
    if (len(before), len(after)) != (len(names), len(node.results)):  # another overload
        return None
    terms = [before[names.index(name)] for name, _ in given]
    terms += (term for term, value in zip(after, node.results, strict=True) if value)
    return _spelled_out(terms, [*(x.ndim for _, x in given), *map(len, shapes)])


def _has_fixed_bins(arguments: Mapping[str, Any]) -> bool:
    """With equal bounds, a histogram takes them from its values."""
    low, high = arguments.get("min", 0), arguments.get("max", 0)
    return isinstance(low, int | float) and isinstance(high, int | float) and low < high


def _terms(rule: str) -> tuple[list[str], list[str]]:
    before, arrow, after = "".join(rule.split()).partition("->")
    return before.split(","), after.split(",") if arrow else []


def _is_term(term: str) -> bool:
    letters = re.findall("[a-zA-Z]", term)
    return bool(_TERM.fullmatch(term)) and len(set(letters)) == len(letters)


def _tensor_arguments(schema: Any) -> list[str]:
    return [argument.name for argument in schema.arguments if "Tensor" in str(argument.type)]


def _spelled_out(terms: Sequence[str], ranks: Sequence[int]) -> Labels | None:
    """Every `...` must stand for as many axes, as torch tells some cases apart by that."""
    labels, batch_ranks = [], set()
    for term, rank in zip(terms, ranks, strict=True):
        named: list[Hashable] = [None if x == "_" else x for x in term.strip(".*")]
        if (spare := rank - len(named)) < 0 or (spare and term == term.strip(".*")):
            return None
        if term.startswith("..."):
            batch_ranks.add(spare)
            labels.append([*range(spare), *named])
        else:
            labels.append(named + [None] * spare)
    return labels if len(batch_ranks) < 2 else None


def _along_dim(
    node: Node, arguments: Mapping[str, Any], given: Sequence[TensorView], shapes: Sequence[Shape]
) -> Labels | None:
    x = given[0]
    defaults = {argument.name: argument.default_value for argument in schema_of(node.op).arguments}
    if "dim" not in defaults or not x.ndim or any(other.ndim != x.ndim for other in given):
        return None
    along = {axis % x.ndim for axis in tree_leaves(arguments.get("dim", defaults["dim"]))}
    kept: list[Hashable] = [None if axis in along else axis for axis in range(x.ndim)]
    dropped = [axis for axis in kept if axis is not None]
    # A scatter's index may cover only a corner.
    kept = [None if len({y.extents[n] for y in given}) > 1 else own for n, own in enumerate(kept)]
    return [*[kept] * len(given), *(kept if len(shape) == x.ndim else dropped for shape in shapes)]
