"""What a checkpoint holds of modules, optimizers and other objects, and how they get it back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardfuse.frontend.pytorch.files.checkpoint_values import (
    RESERVED,
    Saved,
    Values,
    has_state,
    leaves,
)
from shardfuse.frontend.pytorch.files.together import CheckpointError
from shardfuse.frontend.pytorch.files.weight_files import identity_of
from shardfuse.frontend.pytorch.placed import (
    Distribution,
    Placed,
    after_update,
    distribution_of,
    placed,
)
from shardfuse.frontend.pytorch.specs import P
from shardfuse.frontend.pytorch.tensor.empty import reallocate_for_loading
from shardfuse.frontend.pytorch.tensor.sharded_tensor import ShardedTensor, wrap
from shardfuse.frontend.pytorch.tensor.strides import strides_like
from shardfuse.frontend.pytorch.torch_private import disable_torch_function
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.execution.dry_run import DryRun

# These say how an optimizer computes, and not what. The one that is loaded keeps its own.
_OWN_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
# torch's optimizers keep these as plain tensors, even for a parameter that has no axes either.
_SCALARS = ("step", "mu_product", "eta", "mu")
_MOST_NAMED = 8


class Objects:
    """Those of a call that have a `state_dict`."""

    def __init__(self, model: object, optimizer: object, extra: Mapping[str, Any]) -> None:
        if not isinstance(model, nn.Module):
            raise CheckpointError(f"the model is a {type(model).__name__}; pass a torch.nn.Module")
        if optimizer is not None and not has_state(optimizer):
            raise CheckpointError(
                f"the optimizer is a {type(optimizer).__name__}; pass one optimizer, and each "
                "further one under a name of its own"
            )
        if RESERVED in extra:
            raise CheckpointError(f"the name {RESERVED} is taken; choose another")
        given = {"model": model, "optimizer": optimizer, **dict(sorted(extra.items()))}
        self.by_name: dict[str, Any] = {
            name: x.module if isinstance(x, nn.parallel.DistributedDataParallel) else x
            for name, x in given.items()
            if has_state(x)
        }
        self._names: dict[int, str] = {}
        for owner, module in self._of(nn.Module).items():
            for name, parameter in module.named_parameters("" if owner == "model" else owner):
                self._names.setdefault(id(parameter), name)

    def _of(self, kind: type) -> dict[str, Any]:
        return {name: x for name, x in self.by_name.items() if isinstance(x, kind)}

    def parameters(self, optimizer: Optimizer) -> dict[str, torch.Tensor]:
        """By name, in the order in which it numbers them. One of no module is named by number."""
        listed = (x for group in optimizer.param_groups for x in group["params"])
        return {self._names.get(id(x), f"#{number}"): x for number, x in enumerate(listed)}

    def states(self) -> dict[str, Any]:
        return {
            name: self._named_state(x) if isinstance(x, Optimizer) else x.state_dict()
            for name, x in self.by_name.items()
        }

    def notes(self) -> dict[str, Any]:
        return {name: self.note(optimizer) for name, optimizer in self._of(Optimizer).items()}

    def note(self, optimizer: Optimizer) -> dict[str, Any]:
        """What its state does not say."""
        sharded = [name for name, x in self.parameters(optimizer).items() if distribution_of(x)]
        kind, settings = type(optimizer).__name__, sorted(optimizer.defaults)
        return {"class": kind, "settings": settings, "sharded": sharded}

    def _named_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """As torch.distributed.checkpoint.state_dict has it."""
        state, parameters = dict(optimizer.state_dict()), self.parameters(optimizer)
        numbers = (number for group in state["param_groups"] for number in group["params"])
        names = dict(zip(numbers, parameters, strict=True))
        state["state"] = {names.get(key, key): x for key, x in state["state"].items()}
        state["param_groups"] = [
            {**group, "params": [names[number] for number in group["params"]]}
            for group in state["param_groups"]
        ]
        if loose := {name: x for name, x in parameters.items() if id(x) not in self._names}:
            state["parameters"] = loose  # such as master weights, which nothing else would save
        return state


class Loader:
    """Making it reads and checks, and changes nothing. Its `steps` then change the objects."""

    def __init__(self, values: Values, objects: Objects, job: Communicator) -> None:
        self._values, self._folder, self._objects, self._job = values, values.folder, objects, job
        # The objects' own tensors, which are filled in place, and where each one's values are.
        self._targets: dict[object, tuple[torch.Tensor, Saved]] = {}
        self._rounded: list[str] = []
        # Whether the folder has nothing but a model's tensors, under their own names.
        self._is_bare = not values.is_outlined and "model" not in values.is_object
        saved = ["model"] if self._is_bare else sorted(values.is_object)
        if missing := [name for name in objects.by_name if name not in saved]:
            raise CheckpointError(f"it has no {missing[0]}, only {_listed(saved)}; leave that out")
        others, modules, optimizers = [], [], []
        for name, given in objects.by_name.items():
            if values.is_outlined and not values.is_object[name]:
                raise CheckpointError(
                    f"its {name} is a Python value; leave that out, and take it from the result"
                )
            if isinstance(given, nn.Module):
                modules.append(self._module(name, given))
            elif isinstance(given, Optimizer):
                optimizers.append(self._optimizer(name, given))
            else:
                others.append(self._other(name, given))
        # An object that refuses its state does so before the model has changed.
        self.steps = [*others, self._fill, *modules, *optimizers]

    def python_values(self) -> dict[str, Any]:
        taken = {"model", "optimizer", *self._objects.by_name}
        return {
            name: self._values.load(name, self._read)
            for name, is_object in self._values.is_object.items()
            if not (is_object or name in taken or self._is_bare)
        }

    @property
    def warnings(self) -> list[str]:
        found = [f"rounds {_listed(self._rounded)}"] if self._rounded else []
        is_object, given = self._values.is_object, self._objects.by_name
        if names := [x for x in self._values.taken_from_first() if x in given or not is_object[x]]:
            found.append(
                f"gives every rank the {_listed(sorted(names))} of rank 0, as each had its own, "
                "and the number of ranks has changed"
            )
        return found

    def _module(self, name: str, module: nn.Module) -> Callable[[], object]:
        own = module.state_dict(keep_vars=True)
        state = self._values.load(None if self._is_bare else name)
        if not isinstance(state, Mapping):
            raise CheckpointError(f"its {name} is not a module's; leave that out")
        _check_names(name, own, state, "build it as it was when it was saved")
        held = {id(x) for x in own.values()}
        tensors = [*module.named_parameters(), *module.named_buffers()]
        if lost := [key for key, x in tensors if self._is_unmade(x) and id(x) not in held]:
            raise CheckpointError(
                f"{_listed(lost)} would stay on the meta device; build the {name} under "
                "shardfuse.meta_parameters(), which keeps buffers real"
            )

        def resolve(saved: Saved) -> torch.Tensor:
            key = str(saved.path[-1])
            is_top = len(saved.path) == 2 - self._is_bare and not key.endswith("_extra_state")
            target = own.get(key) if is_top else None
            return self._read(saved) if target is None else self._claim(saved, target)

        state = self._values.load(None if self._is_bare else name, resolve)
        return partial(module.load_state_dict, state)

    def _claim(self, saved: Saved, target: torch.Tensor) -> torch.Tensor:
        saved = saved.source_for(target)
        if saved.shape != tuple(target.shape):
            raise CheckpointError(
                f"its {saved.key} is {list(saved.shape)}, and the one to load is "
                f"{list(target.shape)}; build that as it was when it was saved"
            )
        are_floats = saved.dtype.is_floating_point and target.is_floating_point()
        if are_floats and torch.finfo(saved.dtype).eps < torch.finfo(target.dtype).eps:
            self._rounded.append(f"{saved.key} ({saved.dtype} to {target.dtype})")
        elif not are_floats and torch.promote_types(saved.dtype, target.dtype) != target.dtype:
            raise CheckpointError(
                f"its {saved.key} is {saved.dtype}, which {target.dtype} cannot hold; give the one "
                "to load the saved dtype"
            )
        _, first = self._targets.setdefault(identity_of(target), (target, saved))
        if not isinstance(self._job, DryRun):
            self._folder.check(saved.key, target)
            if not self._folder.are_tied(first.key, saved.key):
                ours, theirs = (placed(self._read(x, target)).local for x in (first, saved))
                if ours.dtype != theirs.dtype or not ours.allclose(theirs, 0, 0, equal_nan=True):
                    raise CheckpointError(
                        f"its {first.key} and {saved.key} differ, but the two to load are one "
                        "tensor; untie them"
                    )
        return target

    def _fill(self) -> None:
        for target, saved in () if isinstance(self._job, DryRun) else self._targets.values():
            if self._is_unmade(target):
                reallocate_for_loading(target, self._job.device())
            self._folder.fill(saved.key, target)
            after_update(target)  # a pending backward must not use the new values

    def _optimizer(self, name: str, optimizer: Optimizer) -> Callable[[], None]:
        parameters = self._objects.parameters(optimizer)
        own = self._objects.note(optimizer)
        note = self._values.notes.get(name, own | {"sharded": []})
        were_sharded = set(note["sharded"])
        if note["class"] != own["class"] and note["settings"] != own["settings"]:
            raise CheckpointError(
                f"its {name} is {note['class']}, and the one to load is {own['class']}; use the "
                "same class, or leave it out"
            )
        groups = _matched_groups(name, optimizer, list(parameters), self._values.load(name))

        def resolve(saved: Saved) -> torch.Tensor:
            path = saved.path[1:] if groups else ("state", *saved.path[1:])
            parameter = parameters.get(str(path[1])) if path[1:] else None
            if parameter is None or path[0] not in ("state", "parameters"):
                return self._read(saved)
            if path[0] == "parameters":
                return self._claim(saved, parameter)
            is_scalar = not saved.shape and (parameter.ndim or path[-1] in _SCALARS)
            if not saved.was_sharded and (is_scalar or path[1] in were_sharded):  # a rank's own
                return self._read(saved)
            # State that had its parameter's type follows it. Other state has a type of its own.
            was = self._folder.kind(f"model.{path[1]}")
            dtype = parameter.dtype if was and was[1] == saved.dtype else saved.dtype
            return self._read(saved, parameter, dtype)

        state = self._values.load(name, resolve)
        return partial(
            _load_optimizer, optimizer, parameters, state if groups else {"state": state}
        )

    def _other(self, name: str, given: Any) -> Callable[[], object]:
        own = dict(leaves((name,), given.state_dict()))

        def resolve(saved: Saved) -> torch.Tensor:
            like = own.get(saved.path)
            is_like = isinstance(like, torch.Tensor) and tuple(like.shape) == saved.shape
            return self._read(saved, like if is_like else None)

        return partial(given.load_state_dict, self._values.load(name, resolve))

    def _read(
        self, saved: Saved, like: torch.Tensor | None = None, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        saved = saved.source_for(like)
        dtype, is_dry = dtype or saved.dtype, isinstance(self._job, DryRun)
        if is_dry and (like is not None or saved.was_sharded):
            return self._empty(saved.shape, dtype, like)
        # A dry run keeps new tensors on the meta device, but needs a count of steps or a seed.
        with disable_torch_function() if is_dry else nullcontext():
            self._folder.fill(saved.key, tensor := self._empty(saved.shape, dtype, like))
        return tensor

    def _empty(
        self, shape: tuple[int, ...], dtype: torch.dtype, like: torch.Tensor | None
    ) -> torch.Tensor:
        """Where `like` is, and sharded as that is if it has that shape. Else whole, on the CPU."""
        if like is None:
            return torch.empty(shape, dtype=dtype, device="cpu")
        device = self._job.device() if like.is_meta else like.device
        is_alike = shape == tuple(like.shape)
        if not isinstance(like, ShardedTensor):
            make = partial(torch.empty_like, like) if is_alike else partial(like.new_empty, shape)
            return make(dtype=dtype, device=device)
        where = like._distribution if is_alike else Distribution.of_spec(P(), like.mesh, shape)
        local = torch.empty(where.local_shape(shape), dtype=dtype, device=device)
        made = Placed(local, shape, where)
        return wrap(made, like._spec, strides_like(like)) if is_alike else wrap(made)

    def _is_unmade(self, tensor: torch.Tensor) -> bool:
        return tensor.is_meta and not isinstance(self._job, DryRun)


def _matched_groups(name: str, optimizer: Optimizer, names: list[str], state: Any) -> bool:
    """Raises if the optimizers differ. Without groups, the state is one dict for each parameter."""
    remedy = "give it the same parameters, in the same groups"
    if "param_groups" not in state:
        _check_names(name, set(names) & set(state), state, remedy)
        return False
    if len(state["param_groups"]) != len(optimizer.param_groups):
        raise CheckpointError(
            f"its {name} has {len(state['param_groups'])} parameter groups, and the one to load "
            f"has {len(optimizer.param_groups)}; {remedy}"
        )
    remaining = iter(names)
    for number, (own, saved) in enumerate(
        zip(optimizer.param_groups, state["param_groups"], strict=True)
    ):
        in_group = [next(remaining) for _ in own["params"]]
        _check_names(f"{name}'s group {number}", in_group, saved["params"], remedy)
    return True


def _load_optimizer(
    optimizer: Optimizer, parameters: Mapping[str, torch.Tensor], saved: Mapping[str, Any]
) -> None:
    numbers = {name: number for number, name in enumerate(parameters)}
    remaining, groups = iter(numbers.values()), []
    saved_groups = saved.get("param_groups", optimizer.param_groups)
    for own, group in zip(optimizer.param_groups, saved_groups, strict=True):
        settings = {key: _like(own.get(key), x) for key, x in group.items() if key != "params"}
        settings |= {key: own[key] for key in _OWN_SETTINGS if key in own}
        groups.append(settings | {"params": [next(remaining) for _ in own["params"]]})
    state = {numbers.get(name, name): x for name, x in saved.get("state", {}).items()}
    rest = {key: x for key, x in saved.items() if key != "parameters"}
    optimizer.load_state_dict({**rest, "state": state, "param_groups": groups})
    # torch has converted all but the steps to the parameters' types.
    for name, parameter in parameters.items():
        for key, value in saved.get("state", {}).get(name, {}).items():
            loaded = optimizer.state[parameter].get(key)
            if key != "step" and loaded is not None:
                optimizer.state[parameter][key] = _unrounded(loaded, value)


def _like(own: object, saved: Any) -> Any:
    """A learning rate may be a tensor on a GPU."""
    are_tensors = isinstance(own, torch.Tensor) and isinstance(saved, torch.Tensor)
    return saved.to(own.device) if are_tensors else saved  # type: ignore[attr-defined]


def _unrounded(loaded: Any, saved: Any) -> Any:
    if isinstance(loaded, torch.Tensor) and isinstance(saved, torch.Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if type(loaded) is type(saved) is dict and loaded.keys() == saved.keys():
        return {key: _unrounded(loaded[key], saved[key]) for key in saved}
    if type(loaded) is type(saved) is list and len(loaded) == len(saved):
        return list(map(_unrounded, loaded, saved))
    return saved if isinstance(saved, str) else loaded  # torch takes a string for a sequence


def _check_names(subject: str, own: Collection[Any], saved: Collection[Any], remedy: str) -> None:
    known, wanted = set(saved), set(own)
    if missing := [name for name in own if name not in known]:
        raise CheckpointError(f"its {subject} lacks {_listed(missing)}; {remedy}")
    if unexpected := [name for name in saved if name not in wanted]:
        raise CheckpointError(
            f"its {subject} has {_listed(unexpected)}, which the one to load lacks; {remedy}"
        )


def _listed(names: list[Any]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(str, names[:_MOST_NAMED])) + more
