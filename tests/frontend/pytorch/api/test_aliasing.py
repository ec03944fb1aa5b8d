"""Arguments and results share memory exactly where eager torch's do."""

import torch
from torch import nn

import shardfuse as sf
from shardfuse import P
from tests.frontend.pytorch.one_device import as_on_one_device, filled

X = torch.arange(16.0).view(4, 4)


@as_on_one_device(op_by_op="shares its memory with another input")
def test_arguments_that_overlap_only_in_a_later_call(on):
    function = on.compile(lambda target, other: (target.add_(1), other * 2)[1])
    x, y, plain = on.shard(X, "x"), on.shard(X, "x"), X.clone()
    return function(x, y), function(x, x.detach()), function(plain[1:], plain[:3]), x, plain


@as_on_one_device(op_by_op="shares its memory with another input")
def test_an_argument_that_is_also_closed_over(on):
    x = on.shard(X, "x")
    return on.compile(lambda target: (target.add_(1), x * 2)[1])(x), x


@as_on_one_device(captures=2)
def test_returned_views_of_an_argument(on):
    function, found = on.compile(lambda x: (x[:, : x.shape[1] - 1], x.T[1], x.detach())), []
    for x in (on.shard(X, "x"), on.shard(X[:, 1:], "x"), X.clone()):
        for view in (views := function(x)):
            view.add_(1)
        x.mul_(2)
        found += [x, views]
    return found


@as_on_one_device()
def test_results_that_view_each_other(on):
    y, row, same = on.compile(lambda x: (y := x * 2, y[1], y))(
        x := on.shard(X, "x").requires_grad_()
    )
    row.mul_(3)
    y.sum().backward()
    return y, same is y, x.grad


@as_on_one_device()
def test_a_returned_parameter_is_the_parameter(on):
    class Table(nn.Linear):
        def forward(self, x):
            return self.weight, self.weight[: x.shape[0] - 1], self.bias.data * 2

    model = on.parallelize(filled(Table(4, 4)), {"*": P("x")})
    weight, rows, doubled = model(X)
    rows.sum().backward()
    return weight is model.weight, rows, doubled, model.weight.grad


@as_on_one_device(op_by_op="not contiguous")
def test_a_reshape_is_a_view_only_if_it_can_be(on):
    function = on.compile(lambda x: x.reshape(-1).add_(1) * 2)
    dense, strided = X.clone(), X.clone().T
    return function(dense), function(strided), dense, strided


@as_on_one_device()
def test_in_specs_leave_the_arguments_themselves_to_the_forward(on):
    class Bump(nn.Module):
        def forward(self, x, rows):
            rows.append(rows[0] * 2)
            return x.add_(1) * 2

    model, x, rows = on.parallelize(Bump(), {}, in_specs=P("x")), X.clone(), [X]
    if hasattr(model, "explain"):
        by_position, by_name = model.explain(x, rows), model.explain(rows=rows, x=x)
        assert len(by_name.collectives) == len(by_position.collectives) > 0
    return model(x, rows=rows), x, rows


@as_on_one_device()
def test_updates_reach_the_base_and_the_views_of_a_sharded_argument(on):
    double, x = on.compile(lambda x: x.mul_(2)), on.shard(X, "x")
    across, within = x[1:3], x[:, 1:3]
    for target in (across, within, x):
        double(target)
    return x, across, within


def test_a_definition_reads_an_input_that_overlaps_an_updated_one_as_it_was():
    with sf.FusionDefinition() as fd:
        a, b = (fd.define_tensor([-1], dtype=sf.DataType.Float) for _ in range(2))
        fd.add_output(fd.ops.add(a, b), a)
    for run in (fd.execute, sf.multidevice.MultiDeviceExecutor(fd.fusion).run):
        for _ in range(3):
            run([torch.ones(5)[1:], torch.ones(4)])
        run([(x := torch.arange(5.0))[1:], x[:4]])
        assert x.tolist() == [0, 1, 3, 5, 7]


@as_on_one_device()
def test_a_result_that_is_also_kept(on):
    kept, weight = {}, on.shard(X, "x")
    on.compile(lambda x: kept.update(y=(y := x * weight).detach()) or y)(X).add_(1)
    return kept


@as_on_one_device()
def test_a_returned_view_takes_a_value_that_has_a_gradient(on):
    buffer, x = torch.zeros(4, 4), X.clone().requires_grad_()
    on.compile(lambda buffer: buffer[1:])(buffer).copy_(x[1:] * 2)
    buffer.sum().backward()
    return x.grad


@as_on_one_device(op_by_op="reads a tensor's memory")
def test_a_gathered_result_can_be_updated(on):
    weight = on.shard(X.clone().requires_grad_(), "x")
    (y := on.compile(lambda x: x * weight * x.numpy().sum())(X)).mul_(2).sum().backward()
    return y, weight.grad
