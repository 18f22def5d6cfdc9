import enum

from simulated_gaudi.settings import GENERATION

synDeviceType = enum.Enum(
    "synDeviceType", {"synDeviceGaudi": "GAUDI", "synDeviceGaudi2": "GAUDI2", "synDeviceGaudi3": "GAUDI3"}
)


def _get_device_type():
    return synDeviceType(GENERATION)
