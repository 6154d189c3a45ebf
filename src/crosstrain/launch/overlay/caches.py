"""The download caches, which a rehearsal fills for real so that nothing is fetched twice."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from crosstrain.launch.overlay.entry import is_within

_VARIABLES = (
    "HF_HUB_CACHE",
    "HF_ASSETS_CACHE",
    "HF_DATASETS_CACHE",
    "HF_MODULES_CACHE",
    "HF_XET_CACHE",
    "HUGGINGFACE_HUB_CACHE",
    "TRANSFORMERS_CACHE",
    "SENTENCE_TRANSFORMERS_HOME",
    "KAGGLEHUB_CACHE",
    "SCIKIT_LEARN_DATA",
    "TFDS_DATA_DIR",
    "TIKTOKEN_CACHE_DIR",
)
# The rest of HF_HOME is the user's tokens and settings.
_IN_HF_HOME = ("assets", "datasets", "modules", "xet")
_IN_HOME = (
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
    hugging_face = environment.get("HF_HOME") or f"{base}/huggingface"
    wanted = [f"{hugging_face}/hub", environment.get("TORCH_HOME") or f"{base}/torch"]
    wanted += filter(None, map(environment.get, _VARIABLES))
    optional = [*(f"{hugging_face}/{name}" for name in _IN_HF_HOME), *(f"{home}/{name}" for name in _IN_HOME)]

    def real(folder: str) -> str:
        return os.path.realpath(home + folder[1:] if folder.startswith("~/") else folder)

    folders = {*map(real, wanted), *filter(os.path.isdir, map(real, optional))}
    return sorted(folder for folder in folders if not any(is_within(path, folder) for path in protected))
