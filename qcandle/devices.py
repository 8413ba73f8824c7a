"""The devices, by name. Each is imported only if it is chosen."""

from importlib import import_module

from qcandle.backends.interface import Device
from qcandle.errors import InputError

DEVICES = {"cpu": "CpuProgram", "numba": "NumbaProgram"}  # in `backends/NAME/program.py`


def device_named(name: str) -> Device:
    if not isinstance(name, str) or name not in DEVICES:
        raise InputError(f"there is no device {name!r}; the devices are {', '.join(DEVICES)}")
    return getattr(import_module(f"qcandle.backends.{name}.program"), DEVICES[name])
