"""Runs the ops of torch's own database on sharded inputs, and prints a line of JSON for each.

    python -m tests.frontend.pytorch.lowering.op_database [--every N] [NAME ...]

It is a program, as importing that database changes torch's settings for the whole process.
"""

import argparse
import json
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_methods_invocations import wrapper_set_seed as with_seed
from torch.utils._pytree import tree_leaves, tree_map_only

import shardfuse as sf
from shardfuse.frontend.pytorch.lowering import torch_calls
from shardfuse.frontend.pytorch.tensor import eager
from shardfuse.multidevice.simulator import simulate
from tests.frontend.pytorch.one_device import PAIR, whole

SAMPLES = 4
VERDICTS = ("right", "refused", "crash", "wrong")
TYPES = (torch.float64, torch.float32, torch.complex128, torch.int64, torch.bool)


def name_of(op):
    return f"{op.name}.{op.variant_test_name}".rstrip(".")


def samples_of(op):
    """Spread over the op's samples, with the largest among them."""
    supported = op.supported_dtypes("cpu")
    dtype = next(x for x in (*TYPES, *sorted(supported, key=str)) if x in supported)
    has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    try:
        every = list(op.sample_inputs("cpu", dtype, requires_grad=has_gradient))
    except Exception:  # a few have samples only for a GPU
        return []
    every.sort(key=lambda sample: -sum(x.numel() for x in tensors(arguments_of(sample))))
    return every[:: max(len(every) // SAMPLES, 1)][:SAMPLES]


def arguments_of(sample):
    return (sample.input, *sample.args), sample.kwargs


def tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def function_of(op):
    """Some entries set a seed around the op, which is no part of it."""
    if "wrapper_set_seed" not in getattr(getattr(op.op, "__code__", None), "co_names", ()):
        return op.op
    names = op.op.__globals__ | {with_seed.__name__: lambda f, *a, **k: f(*a, **k)}
    return type(op.op)(op.op.__code__, names, None, op.op.__defaults__, op.op.__closure__)


def outcome(function, given, to_leaf, sample):
    """The results, and the gradients of the inputs."""
    leaves = {id(x): to_leaf(x) if x.layout is torch.strided else x for x in tensors(given)}
    arguments, named = tree_map_only(torch.Tensor, lambda x: leaves[id(x)], given)
    results = function(*arguments, **named)
    inputs = [x for x in leaves.values() if x.requires_grad]
    ends = [x for x in tensors(sample.output_process_fn_grad(results)) if x.requires_grad]
    gradients = []
    if inputs and ends:
        tangents = [torch.arange(x.numel()).cos().to(x.dtype).view(x.shape) for x in ends]
        gradients = torch.autograd.grad(ends, inputs, tangents, materialize_grads=True)
    return whole([tree_leaves(results), list(gradients)])


def judged(op, sample, axis):
    function, given = function_of(op), arguments_of(sample)

    def copied(x):
        return x.detach().clone().requires_grad_(x.requires_grad)

    def sharded(x):
        return sf.shard(x, PAIR, sf.P(*[None] * (axis % x.ndim), "x") if x.ndim else sf.P())

    try:
        before = torch.get_rng_state()
        expected = outcome(function, given, copied, sample)
    except Exception:  # then there is no right value
        return None
    is_random = op.has_nondeterministic_output or not torch.equal(before, torch.get_rng_state())
    try:
        ranks = simulate(2, lambda _: outcome(sf.compile(function), given, sharded, sample))
    except Exception as error:
        return "refused" if isinstance(error, sf.ShardfuseError) else "crash", repr(error)
    if is_random:
        expected, *ranks = tree_map_only(torch.Tensor, torch.zeros_like, [expected, *ranks])
    try:
        torch.testing.assert_close(comparable(ranks), comparable([expected] * 2), equal_nan=True)
    except AssertionError as error:
        return "wrong", str(error)
    return "right", ""


def comparable(tree):
    """`assert_close` takes only tensors and numbers."""
    return [
        x if isinstance(x, torch.Tensor | int | float | complex) else hash(x)
        for x in tree_leaves(tree)
    ]


def report(op):
    torch_calls._WARNED_OF.clear()
    eager._WARNED_OF.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = [judged(op, sample, -n) for n, sample in enumerate(samples_of(op))]
    texts = (str(warning.message) for warning in caught)
    fallbacks = sorted({x for x in texts if "op by op" in x or "through torch" in x})
    verdict, why = max(filter(None, found), key=lambda x: VERDICTS.index(x[0]), default=("", ""))
    return {"op": name_of(op), "verdict": verdict, "why": why, "fallbacks": fallbacks}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    for op in op_db[:: options.every]:
        is_wanted = name_of(op) in options.names or not options.names
        if is_wanted and op.supported_dtypes("cpu"):
            print(json.dumps(report(op)), flush=True)


if __name__ == "__main__":
    main()
