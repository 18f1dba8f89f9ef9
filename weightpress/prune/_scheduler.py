"""Schedulers, which change a setting of a data sparsifier as training goes on."""

import warnings
from typing import Any

from weightpress.errors import InputError
from weightpress.prune._errors import InputTypeError

# The setting in which `CubicScheduler` keeps an entry's final level, as torch keeps `initial_lr`.
_FINAL_LEVEL = "final_sparsity_level"


class _CountedStep:
    """Wraps a sparsifier's `step` and counts its calls, so that a scheduler can check the order."""

    def __init__(self, sparsifier: Any) -> None:
        self.sparsifier, self.step = sparsifier, sparsifier.step

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.sparsifier._step_count += 1
        return self.step(*args, **kwargs)


class BaseDataScheduler:
    """Sets `schedule_param` of each entry to what a subclass's `get_schedule_param` returns.

    The constructor takes the first step. After that, step the sparsifier before the scheduler.
    """

    def __init__(
        self, data_sparsifier: Any, schedule_param: str, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        if not all(hasattr(data_sparsifier, name) for name in ("data_groups", "step")):
            raise InputTypeError(f"needs a data sparsifier, got {type(data_sparsifier).__name__}")
        self.data_sparsifier, self.schedule_param = data_sparsifier, schedule_param
        self.base_param = self._current()
        self.last_epoch, self.verbose = last_epoch, verbose
        self._step_count, self._get_sp_called_within_step = 0, False
        if not isinstance(data_sparsifier.step, _CountedStep):
            data_sparsifier.step = _CountedStep(data_sparsifier)
        data_sparsifier._step_count = 0
        self.step()

    def get_schedule_param(self) -> dict[str, Any]:
        """The new value of `schedule_param` for each entry, by name, at epoch `last_epoch`."""
        raise NotImplementedError("a scheduler must define get_schedule_param")

    def get_last_param(self) -> dict[str, Any]:
        """Each entry's value after the last step."""
        return self._last_param

    def step(self) -> None:
        """Advance one epoch. The masks change at the sparsifier's next step."""
        if self._step_count == 1:
            self._check_order()
        self._step_count += 1
        self.last_epoch += 1
        self._get_sp_called_within_step = True
        try:
            values = self.get_schedule_param()
        finally:
            self._get_sp_called_within_step = False
        for name, value in values.items():
            self.data_sparsifier.data_groups[name][self.schedule_param] = value
            if self.verbose:
                print(f"Adjusting {self.schedule_param} for group {name} to {value}")
        self._last_param = self._current()
        self.data_sparsifier.enable_mask_update = True

    def state_dict(self) -> dict[str, Any]:
        """Every attribute but the sparsifier, which has a state dict of its own."""
        return {key: value for key, value in vars(self).items() if key != "data_sparsifier"}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.schedule_param}: {self.base_param})"

    def _current(self) -> dict[str, Any]:
        groups = self.data_sparsifier.data_groups
        return {name: config.get(self.schedule_param) for name, config in groups.items()}

    def _check_order(self) -> None:
        # Warning filters match the start of a message, so each starts as torch's does.
        if not isinstance(self.data_sparsifier.step, _CountedStep):
            opening = "Seems like `data_sparsifier.step()` has been overridden"
        elif self.data_sparsifier._step_count < 1:
            opening = "Detected call of `scheduler.step()` before `data_sparsifier.step()`"
        else:
            return
        warnings.warn(
            f"{opening}. Step the sparsifier first, or the schedule's first value is never used.",
            stacklevel=3,
        )


class CubicScheduler(BaseDataScheduler):
    """Raises each entry's `sparsity_level` from `initial_level` to its level at construction.

    The rise starts at epoch `start` and takes `steps` epochs, fast at first and then slowly. With
    `last_epoch`, it continues towards the levels of the scheduler that the sparsifier had before.
    """

    def __init__(
        self,
        data_sparsifier: Any,
        steps: int,
        *,
        start: int = 0,
        initial_level: float = 0.0,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        if not (steps >= 1 and start >= 0 and 0 <= initial_level <= 1):
            raise InputError(
                "needs steps >= 1, start >= 0 and initial_level in 0..1, "
                f"got {steps}, {start} and {initial_level}"
            )
        self.steps, self.start, self.initial_level = steps, start, initial_level
        for config in getattr(data_sparsifier, "data_groups", {}).values():
            if last_epoch != -1:
                config["sparsity_level"] = self._final_level(data_sparsifier, config, last_epoch)
            config[_FINAL_LEVEL] = config.get("sparsity_level")
        super().__init__(data_sparsifier, "sparsity_level", last_epoch, verbose)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also restore the sparsifier's levels, which the constructor's step has reset."""
        super().load_state_dict(state_dict)
        for name, config in self.data_sparsifier.data_groups.items():
            config["sparsity_level"] = self._last_param.get(name, config["sparsity_level"])
            config[_FINAL_LEVEL] = self.base_param.get(name, config["sparsity_level"])

    def get_schedule_param(self) -> dict[str, Any]:
        return {
            name: self._level(final, self.last_epoch) for name, final in self.base_param.items()
        }

    def _level(self, final: float, epoch: int) -> float:
        left = (1 - min(max(epoch - self.start, 0) / self.steps, 1)) ** 3
        return left * self.initial_level + (1 - left) * final

    def _final_level(self, sparsifier: Any, config: dict[str, Any], last_epoch: int) -> Any:
        """The level towards which a resumed entry rises."""
        if _FINAL_LEVEL in config:
            return config[_FINAL_LEVEL]
        # An earlier release's state has only the level reached, perhaps on the way to the default.
        level = config.get("sparsity_level")
        default = getattr(sparsifier, "defaults", {}).get("sparsity_level")
        if default is None or level == default:
            return level
        if level in (self._level(default, last_epoch), self._level(default, last_epoch + 1)):
            return default
        if last_epoch < self.start + self.steps:
            warnings.warn(
                f"No {_FINAL_LEVEL} is recorded, so an entry's present level of {level} is taken "
                f"as final. To resume towards another, set {_FINAL_LEVEL} in its `data_groups`.",
                stacklevel=3,
            )
        return level
