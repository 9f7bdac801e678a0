"""`Description`: the properties of a pipeline or a model that a user can specify if s2fast cannot detect them."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any

from s2fast.errors import OptionError

type Names = Any  # `str | Iterable[str]` as an argument, and `tuple[str, ...]` as an attribute


@dataclass(frozen=True)
class Description:
    """Properties of a pipeline that s2fast cannot detect. An error message says when one is needed.

    Omitted fields are detected, and specified fields are validated in the same way as detected ones. A field that
    takes names accepts one string or an iterable of strings, and stores a tuple.

    Attributes:
        transformers: The names of the pipeline's attributes that hold the models which its loop calls.
        blocks: The name of each model's `nn.ModuleList` or `nn.Sequential` of blocks, or several in execution order.
        passthrough: A function that returns the output of a dropped block. It is called with the block's arguments,
            or with only the first if it cannot take more.
        branches: A name for each branch of a step, in the order of the transformer calls and of their batches.
            Exactly one must be "cond". It applies only to steps that have this many branches, and in which the
            loop's arithmetic does not identify the conditional branch.

    Raises:
        OptionError: A field has an invalid value.
    """

    transformers: Names = ()
    blocks: Names = ()
    passthrough: Callable[..., Any] | None = None
    branches: Names = ()

    def __post_init__(self) -> None:
        for field_name in ("transformers", "blocks", "branches"):
            value = getattr(self, field_name)
            names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
            if not all(isinstance(name, str) for name in names):
                raise OptionError(f"{field_name} must be a name or a list of names, not {value!r}.")
            object.__setattr__(self, field_name, names)
        if self.branches and self.branches.count("cond") != 1:
            raise OptionError(f'branches must contain "cond" exactly once, but it is {self.branches!r}.')
        if self.passthrough is not None:
            if not callable(self.passthrough):
                raise OptionError(f"passthrough must be a function, not {self.passthrough!r}.")
            object.__setattr__(self, "passthrough", _wrap_unary_passthrough(self.passthrough))


def get_first_argument(*args: Any, **kwargs: Any) -> Any:
    return (*args, *kwargs.values())[0]


def _wrap_unary_passthrough(passthrough: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that accepts all arguments of a block.

    `passthrough` receives only the first if it takes one positional argument and no keyword-only ones, or if it has no
    signature, like `torch.zeros_like`.
    """
    function = getattr(passthrough, "forward", passthrough)
    with suppress(TypeError, ValueError):
        signature(function).bind_partial(None, None)
        return passthrough
    with suppress(ValueError):
        if any(parameter.kind >= parameter.KEYWORD_ONLY for parameter in signature(function).parameters.values()):
            return passthrough
    return partial(_call_with_first_argument, passthrough)


def _call_with_first_argument[T](function: Callable[[Any], T], /, *args: Any, **kwargs: Any) -> T:
    return function(get_first_argument(*args, **kwargs))
