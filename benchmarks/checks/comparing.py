"""Holds results in a narrow type to eager's accuracy."""

import traceback

import torch

import shardfuse as sf


def whole(tensor):
    return tensor.full() if isinstance(tensor, sf.ShardedTensor) else tensor


def assert_as_exact_as_eager(ours, eager, exact, dtype):
    """Each is a dict of tensors. Returns our largest error.

    Against the float32 result, ours may be off by twice what eager in `dtype` is, and a rounding.
    """
    assert ours.keys() == exact.keys(), f"the results are {list(ours)}, not {list(exact)}"
    rounding, errors = max(torch.finfo(dtype).eps / 2, 1e-5), []
    for name, expected in exact.items():
        result = whole(ours[name].detach())
        assert result.shape == expected.shape, f"{name} has the shape {result.shape}"
        error, allowed = _error(result, expected), 2 * _error(eager[name], expected) + rounding
        assert error <= allowed, f"{name} is off by {error:.1e}, where {allowed:.1e} is allowed"
        errors.append(error)
    return max(errors)


def _error(result, exact):
    """As a share of the norm."""
    difference = result.detach().float() - exact.detach()
    return (difference.norm() / exact.detach().norm().clamp(min=1e-30)).item()


def with_gradients(function, inputs, gradient):
    """The output, and the gradient of each of a dict of tensors."""
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    output = whole(function(*leaves.values()))
    output.backward(gradient.to(output.dtype))
    return {"output": output} | {f"{name}'s gradient": x.grad for name, x in leaves.items()}


def widened(tensors):
    return {name: x.float() for name, x in tensors.items()}


def for_each(cases, check):
    """Returns each case's result by its name. It tries all, so that one run shows every failure."""
    results, failures = {}, []
    for name, case in cases.items():
        try:
            results[name] = check(case)
        except Exception as error:
            traceback.print_exc()
            failures.append(f"[{name}] {type(error).__name__}: {str(error)[:100]}")
    assert not failures, f"{len(failures)} of {len(cases)} cases: {' '.join(failures)}"
    return results
