"""Reads a data set apart from the model."""

from crosstrain.findings.journal import Journal
from crosstrain.hooks.patching import Patches
from crosstrain.launch.settings import Settings


def install(patches: Patches, settings: Settings, journal: Journal) -> None:
    pass
