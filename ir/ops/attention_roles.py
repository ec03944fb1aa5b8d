"""What each tensor of an attention op is. The optional ones are told apart by their number."""

# Each has the query's leading axes, then these: queries, keys, and the two head sizes.
# A seed is either one number for each query, or one for the whole op.
LAST_AXES = {
    **{"query": "qd", "key": "kd", "value": "ke", "mask": "qk", "seed": "q"},
    **{"output": "qe", "logsumexp": "q", "gradient": "qe"},
}
HEADS = ("query", "key", "value")
SAVED = ("output", "logsumexp")
# A mask that is unchanged by adding this, as finfo.min is, drowns the scores that it is added to.
DROWNED = 8.0


def operand_roles(count: int, is_backward: bool, has_seed: bool) -> tuple[str, ...]:
    """A backward that lacks the forward's results runs it again."""
    first = (*HEADS, *["gradient"] * is_backward)
    pairs, masks = divmod(count - len(first) - has_seed, 2)
    return (*first, *SAVED * pairs, *["mask"] * masks, *["seed"] * has_seed)


def result_roles(is_backward: bool) -> tuple[str, ...]:
    return HEADS if is_backward else SAVED
