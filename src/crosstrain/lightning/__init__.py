"""Lightning's plugins, and its 1.x API."""

from crosstrain.hooks.patching import Patches


def install(patches: Patches) -> None:
    pass
