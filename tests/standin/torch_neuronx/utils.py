import os

from .device import runtime

PLATFORM = os.environ.get("STAND_IN_PLATFORM", "trn2") + " (a stand-in)"


def get_logical_neuron_cores():
    runtime.started = True
    return os.environ.get("NEURON_LOGICAL_NC_CONFIG") or os.environ.get("STAND_IN_LNC", "2")


def get_platform_target():
    runtime.started = True
    return PLATFORM
