"""Extensions of argparse: actions, a help formatter, and the functions that parse and validate flag values."""

import argparse
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from s2fast.cli.console import print_warning
from s2fast.errors import OptionError
from s2fast.settings import read_settings
from s2fast.utils.atomic_io import read_json


class CompactHelpFormatter(argparse.HelpFormatter):
    """Omits the optional flags from the usage line, because the list below it has them all."""

    def add_usage(
        self, usage: str | None, actions: Iterable[argparse.Action], groups: Iterable[Any], prefix: str | None = None
    ) -> None:
        positionals = [str(action.metavar) for action in actions if not action.option_strings]
        super().add_usage(" ".join(["%(prog)s", *positionals, "[options]"]), actions, groups, prefix)


class StoreOnceAction(argparse.Action):
    """The "store" action, with a warning if the flag is repeated with a different value.

    Like `ExtendUniqueAction`, it adds its `dest` to `explicit_names`, the flags that a settings file does not replace.
    """

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: object, flag: str | None = None
    ) -> None:
        if self.dest == "model" and "value_error" in namespace:  # that token was not MODEL after all
            raise namespace.value_error
        if self.dest in namespace.explicit_names and value != getattr(namespace, self.dest):
            print_warning(f"{flag} takes one value in this command. The last value is used.")
        namespace.explicit_names |= {self.dest}
        setattr(namespace, self.dest, value)


class ExtendUniqueAction(argparse.Action):
    """The "extend" action without duplicates. The values replace the default.

    argparse passes every following token to such a flag. If the last token does not parse and MODEL is still unset,
    as in `--seed 1 MODEL`, it becomes MODEL. argparse's `choices` would reject it first, so `type` must validate.
    """

    def __init__(self, *, type: Callable[[str], object], nargs: str = "+", **kwargs: Any) -> None:
        super().__init__(nargs=nargs, **kwargs)
        self.parse_value, self.values = type, list[object]()

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, tokens: Any, flag: str | None = None
    ) -> None:
        for index, token in enumerate(tokens):
            try:
                if (value := self.parse_value(token)) not in self.values:
                    self.values.append(value)
            except argparse.ArgumentTypeError as error:
                value_error = argparse.ArgumentError(self, str(error))
                is_value_required = index == 0 and self.nargs == "+"
                if is_value_required or index < len(tokens) - 1 or namespace.model is not None:
                    raise value_error from None
                namespace.model, namespace.value_error = token, value_error
                parser.get_default("model_action").required = False
        namespace.explicit_names |= {self.dest}
        setattr(namespace, self.dest, self.values)


def make_value_parser[T](
    convert: Callable[[str], T], expected: str, is_valid: Callable[[T], bool] = lambda _: True
) -> Callable[[str], T]:
    """Return an argparse `type` that applies `convert` and `is_valid`. `expected` describes valid values."""

    def parse_value(text: str) -> T:
        try:
            if is_valid(value := convert(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {expected}, not {text!r}")

    return parse_value


def make_int_parser(minimum: int, maximum: int) -> Callable[[str], int]:
    return make_value_parser(
        int, f"an integer from {minimum} to {maximum:,}", lambda value: minimum <= value <= maximum
    )


def make_float_or_list_parser[T](convert_item: Callable[[str], T], expected: str) -> Callable[[str], float | list[T]]:
    """Return a parser for a float or, if the text has a comma, a list. "3," is a list of one item."""

    def convert_text(text: str) -> float | list[T]:
        return [convert_item(item) for item in text.split(",") if item] if "," in text else float(text)

    return make_value_parser(convert_text, expected)


parse_seed = make_int_parser(0, 2**64 - 1)
parse_finite_float = make_value_parser(float, "a finite number", math.isfinite)
parse_fraction = make_value_parser(float, "above 0 and at most 1", lambda value: 0 < value <= 1)


class StoredBudget(dict[str, Any]):
    """A calibrated budget from a calibration file or a settings file. As a string it is the value that selects it."""

    reference = ""

    def __str__(self) -> str:
        return self.reference


def parse_step_budget(text: str) -> float | list[int] | StoredBudget:
    if text.endswith(".json"):
        return _read_settings_budget(text)
    path, _, fraction = text.rpartition(":")
    if not path:
        expected = "a fraction, comma-separated step indices, or FILE:FRACTION from s2fast calibrate"
        return make_float_or_list_parser(int, expected)(text)
    try:
        budgets = {item["share"]: StoredBudget(item) for item in read_json(Path(path))["step_budgets"]}
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise argparse.ArgumentTypeError(f"{path} is not a calibration.json of s2fast calibrate") from None
    if (budget := budgets.get(parse_fraction(fraction))) is None:
        available = ", ".join(map(str, budgets)) or "none"
        raise argparse.ArgumentTypeError(
            f"{path} has no step budget for the fraction {fraction}. Available fractions: {available}"
        )
    budget.reference = text
    return budget


def _read_settings_budget(path: str) -> StoredBudget:
    message = f"{path} is not a settings file with a calibrated step_budget. For a calibration.json, append :FRACTION"
    try:
        value = read_settings(path).options.get("step_budget")
    except (OSError, OptionError):
        raise argparse.ArgumentTypeError(message) from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(message)
    budget = StoredBudget(value)
    budget.reference = path
    return budget
