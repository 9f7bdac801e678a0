"""Deep copies of unused pipelines. They are several times faster than a rebuild or than `copy.deepcopy` alone."""

import copy

from torch import nn

IMMUTABLE_TYPES = (bool, int, float, str, type(None))


def _copy_module(module, memo):
    if id(module) in memo:
        return memo[id(module)]
    module_copy = memo[id(module)] = object.__new__(type(module))
    vars(module_copy).update({name: _copy_value(x, memo) for name, x in vars(module).items()})
    return module_copy


def _copy_value(x, memo):
    if isinstance(x, IMMUTABLE_TYPES):
        return x
    if isinstance(x, (dict, set)) and not x:  # most attributes of a module are empty hook registries
        return type(x)()
    if type(x) is dict:
        return {key: _copy_value(item, memo) for key, item in x.items()}
    if isinstance(x, nn.Module):
        return _copy_module(x, memo)
    if type(x) is nn.Parameter and id(x) not in memo:
        memo[id(x)] = nn.Parameter(x.data.clone(), x.requires_grad)
    return copy.deepcopy(x, memo)


def copy_case(case):
    memo = {}
    for component in case.pipe.components.values():
        if isinstance(component, nn.Module):
            _copy_module(component, memo)
    return copy.deepcopy(case, memo)
