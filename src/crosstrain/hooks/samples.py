"""Events for the samples that a DataLoader reads."""

from crosstrain.hooks.patching import Patches


def install(patches: Patches) -> None:
    pass
