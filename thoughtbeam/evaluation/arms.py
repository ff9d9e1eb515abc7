"""Parses the methods and trace counts that a comparison runs."""

from collections.abc import Mapping, Sequence
from typing import Any

from thoughtbeam.errors import InvalidInput
from thoughtbeam.policies import Policy
from thoughtbeam.policies.registry import BUILTIN_OPTION_MODELS, validate_method_options
from thoughtbeam.schema.options import Options, parse_method_spec


def parse_method_specs(
    method_specs: Sequence[str],
    trace_counts: Sequence[int],
    shared_options: Mapping[str, Any],
    policy_classes: Mapping[str, type[Policy]],
) -> dict[str, Options]:
    """Return the options for each of `method_specs` (NAME or NAME:OPTION=VALUE,...) at each trace count.

    Each of `shared_options` goes to the methods that accept it.
    """
    arms: dict[str, Options] = {}
    unused_options = set(shared_options)
    for spec in method_specs:
        try:
            name, overrides = parse_method_spec(spec)
        except ValueError as error:
            raise InvalidInput(str(error)) from None
        unsupported = BUILTIN_OPTION_MODELS.keys() - policy_classes.get(name, Policy).options
        accepted = {option: value for option, value in shared_options.items() if option not in unsupported}
        unused_options -= accepted.keys()
        sweep: Sequence[int | None] = trace_counts if trace_counts and "traces" not in overrides else [None]
        for trace_count in sweep:
            key = f"{spec}@{trace_count}" if len(sweep) > 1 else spec
            if key in arms:
                raise InvalidInput(f"{key} is named twice")
            options = Options.parse({**accepted, "traces": trace_count, **overrides, "method": name})
            # A service at --url may have methods that are unknown here. It validates those itself.
            arms[key] = (
                validate_method_options(policy_classes, options) if name in policy_classes else options
            )
    if unused_options:
        raise InvalidInput(f"none of the methods takes the option '{min(unused_options)}'")
    return arms
