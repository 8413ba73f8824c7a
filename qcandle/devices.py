"""The devices, by name. Each is imported only if it is chosen."""

from importlib import import_module

from qcandle.backends.interface import Device
from qcandle.backends.learning import TrainingDevice
from qcandle.errors import InputError

DEVICES = {"cpu": "CpuProgram", "numba": "NumbaProgram"}  # in `backends/NAME/program.py`
_LEARNERS = {"cpu": "CpuLearner", "numba": "NumbaLearner"}  # in `backends/NAME/learner.py`
_CACHE_TYPES = {"cpu": ("F16", "Q8_0"), "numba": ("F16",)}  # a device may keep more bits than the default asks for


def device_named(name: str) -> Device:
    if not isinstance(name, str) or name not in DEVICES:
        raise InputError(f"there is no device {name!r}; the devices are {', '.join(DEVICES)}")
    return getattr(import_module(f"qcandle.backends.{name}.program"), DEVICES[name])


def training_device_named(name: str) -> TrainingDevice:
    if not isinstance(name, str) or name not in _LEARNERS:
        raise InputError(f"there is no device {name!r} that trains; those that do are {', '.join(_LEARNERS)}")
    return getattr(import_module(f"qcandle.backends.{name}.learner"), _LEARNERS[name])


def cache_type_named(name: str, device: str) -> str:
    """In its usual spelling, if that device has it."""
    if (usual := str(name).upper()) not in _CACHE_TYPES[device]:
        raise InputError(f"the {device} device has no cache type {name!r}; it has {', '.join(_CACHE_TYPES[device])}")
    return usual
