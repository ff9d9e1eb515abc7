"""Applies the operator's `default_options` and caps to a request, and selects the default method."""

from collections.abc import Mapping
from typing import Any, TypeVar

from thoughtbeam.coordinator.defaults import select_tuning
from thoughtbeam.errors import InvalidInput, StartupError
from thoughtbeam.policies import Auto, Gambit, Majority, Policy
from thoughtbeam.policies.registry import Methods, get_policy_class, validate_method_options
from thoughtbeam.protos import engine_pb2 as pb
from thoughtbeam.schema.options import Options, Query
from thoughtbeam.schema.tuning import Tuning
from thoughtbeam.settings import Settings

OptionsT = TypeVar("OptionsT", bound=Options)

# `Defaults` reads these two from the settings, since it may scale or clamp a default but not a request.
_RESOLVED_LATER = frozenset({"traces", "max_tokens"})


class ServiceOptions:
    def __init__(self, settings: Settings, methods: Methods, tuning: Tuning | None = None) -> None:
        """Raises `StartupError` if `default_options` has an unknown method, or an option that it ignores."""
        self._methods, self._tuning = methods, tuning
        try:
            validate_method_options(
                methods, Options.parse({**(tuning.options if tuning else {}), "method": "auto"})
            )
        except InvalidInput as error:
            raise StartupError(f"the tuning's options are invalid: {error}") from None
        self._verifier_names = list(settings.verifiers)
        self._caps = {"deadline": settings.max_deadline, "budget": settings.max_budget}
        try:
            defaults = validate_method_options(methods, settings.default_options)
        except InvalidInput as error:
            raise StartupError(f"default_options: {error}") from None
        general_names = Options.model_fields.keys() - _RESOLVED_LATER
        self._general_defaults = defaults.model_dump(include=general_names, exclude_defaults=True)
        self._method_defaults = defaults.method_options

    def apply_defaults(self, options: OptionsT) -> OptionsT:
        """Validate `options`, and fill in those that apply to every method. Raises `InvalidInput`."""
        for name, cap in self._caps.items():
            if cap and (value := getattr(options, name) or 0) > cap:
                raise InvalidInput(f"{name} is {value:,.10g}, but this service allows at most {cap:,.10g}")
        defaults: dict[str, Any] = self._caps | self._general_defaults
        default_arguments = defaults.pop("chat_template_kwargs", None)
        if isinstance(options, Query) and options.question is None:
            defaults.pop("instruction", None)
        if default_arguments and not (isinstance(options, Query) and options.has_whole_prompt):
            arguments = default_arguments | (options.chat_template_kwargs or {})
            options = options.model_copy(update={"chat_template_kwargs": arguments})
        options = _fill_missing(options, defaults)
        if options.verifier and options.verifier not in self._verifier_names:
            names = ", ".join(self._verifier_names) or "none"
            raise InvalidInput(f"unknown verifier '{options.verifier}': the setting 'verifiers' has {names}")
        if options.passing_traces and not options.verifier:
            raise InvalidInput("'passing_traces' needs a 'verifier'")
        return validate_method_options(self._methods, options)

    def select_method(self, options: OptionsT, engine: pb.EngineInfo) -> tuple[type[Policy], OptionsT]:
        """Return the policy class, and `options` with the method and the operator's defaults for it."""
        method = options.method or self._select_default_method(options, engine)
        policy_class = get_policy_class(self._methods, method)
        defaults = {
            name: value for name, value in self._method_defaults.items() if name in policy_class.options
        }
        options = _fill_missing(options, {"method": method, **defaults})
        return policy_class, validate_method_options(self._methods, options)

    def _select_default_method(self, options: Options, engine: pb.EngineInfo) -> str:
        """Return the preferred method, unless only another takes the options of the request or operator."""
        # Gambit prunes by score and forks, so it needs a validated scorer and a reusable prefix cache.
        untuned_method = (
            "gambit" if engine.scorer_is_validated and not engine.recomputes_forks else "majority"
        )
        option_names = options.method_options.keys()
        if option_names & (Auto.options - Gambit.options):
            return "auto"
        if option_names & (Gambit.options - Majority.options):
            return "gambit"
        tuning = select_tuning(self._tuning, options)
        has_vote_option = "vote" in option_names | self._method_defaults.keys()
        return "auto" if tuning and tuning.beats_majority and not has_vote_option else untuned_method


def _fill_missing(options: OptionsT, defaults: Mapping[str, object]) -> OptionsT:
    requested = options.model_dump(include=set(defaults), exclude_defaults=True, exclude_none=True)
    return options.model_copy(update={**defaults, **requested})
