"""The download caches, which a rehearsal fills for real so that nothing is fetched twice."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from crosstrain.launch.overlay.entry import is_within

_VARIABLES = (
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_ASSETS_CACHE",
    "HF_DATASETS_CACHE",
    "HF_MODULES_CACHE",
    "HF_XET_CACHE",
    "HUGGINGFACE_HUB_CACHE",
    "TRANSFORMERS_CACHE",
    "SENTENCE_TRANSFORMERS_HOME",
    "TORCH_HOME",
    "KAGGLEHUB_CACHE",
    "SCIKIT_LEARN_DATA",
    "TFDS_DATA_DIR",
    "TIKTOKEN_CACHE_DIR",
)
_DEFAULTS = {"HF_HOME": "huggingface", "TORCH_HOME": "torch"}
_ONLY_IF_PRESENT = (
    ".cache/clip",
    ".cache/kagglehub",
    ".cache/whisper",
    ".keras/datasets",
    "nltk_data",
    "scikit_learn_data",
    "tensorflow_datasets",
)


def download_caches(environment: Mapping[str, str], protected: Sequence[str]) -> list[str]:
    """The caches' real paths, which need not exist yet. A folder that holds a `protected` path is more than a cache."""
    home = environment.get("HOME") or os.path.expanduser("~")
    base = environment.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")
    folders = [environment[name] for name in _VARIABLES if environment.get(name)]
    folders += [os.path.join(base, folder) for name, folder in _DEFAULTS.items() if not environment.get(name)]
    folders += filter(os.path.isdir, (os.path.join(home, folder) for folder in _ONLY_IF_PRESENT))
    real = {os.path.realpath(home + folder[1:] if folder.startswith("~/") else folder) for folder in folders}
    return sorted(folder for folder in real if not any(is_within(path, folder) for path in protected))
