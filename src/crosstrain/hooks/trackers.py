"""Keeps a rehearsal's results off experiment trackers and the Hugging Face hub."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from crosstrain.findings import sites
from crosstrain.findings.journal import Journal
from crosstrain.hooks.patching import Patches, Replacer

_COMMITS = ("create_commit", "upload_file", "upload_folder", "delete_file", "delete_files", "delete_folder")
_OTHER_CHANGES = (
    "batch_bucket_files",
    "create_branch",
    "create_pull_request",
    "create_tag",
    "delete_branch",
    "delete_repo",
    "delete_tag",
    "move_repo",
    "preupload_lfs_files",
    "super_squash_history",
    "update_repo_settings",
    "update_repo_visibility",
    "upload_large_folder",
)
_MLFLOW_REGISTRIES = (
    "_tracking_service.registry:TrackingStoreRegistry",
    "_model_registry.registry:ModelRegistryStoreRegistry",
)


def offline_environment(scratch: str) -> dict[str, str]:
    return {
        "CLEARML_OFFLINE_MODE": "1",
        "COMET_MODE": "offline",
        "COMET_START_ONLINE": "0",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "NEPTUNE_MODE": "offline",
        "SWANLAB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_MODE": "offline",
        # wandb's service is a native program, which a path overlay cannot reach.
        **dict.fromkeys(("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), scratch),
    }


def install(patches: Patches, scratch: str, journal: Journal) -> None:
    """Overrule what a program asks for in its code, which outranks the environment."""

    def forcing(**forced: Any) -> Replacer:
        def make(original: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(original)
            def call(*args: Any, **kwargs: Any) -> Any:
                # A program may switch its tracker off altogether.
                kept = {"mode": kwargs["mode"]} if kwargs.get("mode") in ("disabled", "debug") else {}
                return original(*args, **kwargs | forced | kept)

            return call

        return make

    def local_store(original: Callable[..., Any]) -> Callable[..., Any]:
        def get(registry: Any, uri: str, *args: Any) -> Any:
            local = uri.startswith(("file:", "sqlite:")) or (":" not in uri and not uri.startswith("databricks"))
            return original(registry, uri if local else os.path.join(scratch, "mlflow-runs"), *args)

        get.cache_clear = original.cache_clear  # type: ignore[attr-defined]
        return get

    def skipping(result: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def skip(*args: Any, **kwargs: Any) -> Any:
            journal.not_simulated("nothing was pushed to the Hugging Face hub", sites.locate(sites.user_site()))
            if not kwargs.get("run_as_future"):
                return result(*args, **kwargs)
            from concurrent.futures import Future

            future: Future[Any] = Future()
            future.set_result(result(*args, **kwargs))
            return future

        return skip

    def skip_pushes(hub: ModuleType) -> None:
        def repository(api: Any, repo_id: str = "rehearsal", *args: Any, **kwargs: Any) -> Any:
            name = repo_id if "/" in repo_id else f"rehearsal/{repo_id}"
            return hub.RepoUrl(f"{hub.api.endpoint}/{name}", endpoint=hub.api.endpoint)

        def commit(*args: Any, **kwargs: Any) -> Any:
            revision = "0" * 40
            url = f"{repository(None, kwargs.get('repo_id', 'rehearsal'))}/commit/{revision}"
            return hub.CommitInfo(commit_url=url, commit_message="", commit_description="", oid=revision)

        results = {"create_repo": repository} | dict.fromkeys(_COMMITS, commit)
        for name, result in (results | dict.fromkeys(_OTHER_CHANGES, _nothing)).items():
            if hasattr(hub.HfApi, name):
                patches.set(hub.HfApi, name, skipping(result, getattr(hub.HfApi, name)))
                # The module's own function is a method that was bound when it was imported.
                patches.set(hub, name, getattr(hub.api, name))

    patches.when_imported("huggingface_hub.hf_api", skip_pushes)
    patches.replace_all(
        {
            # These also call the hub to read, and the repository may never have been made.
            "transformers.utils.hub:PushToHubMixin.push_to_hub": functools.partial(skipping, _nothing),
            "datasets.arrow_dataset:Dataset.push_to_hub": functools.partial(skipping, _nothing),
            "datasets.dataset_dict:DatasetDict.push_to_hub": functools.partial(skipping, _nothing),
            "huggingface_hub.repocard:RepoCard.push_to_hub": functools.partial(skipping, _nothing),
            "wandb:init": forcing(mode="offline", dir=scratch),
            "wandb:login": lambda original: lambda *args, **kwargs: True,
            "neptune:init_run": forcing(mode="offline"),
            "comet_ml:start": forcing(online=False),
            "comet_ml:Experiment.__init__": forcing(disabled=True),
            **{f"mlflow.tracking.{name}._get_store_with_resolved_uri": local_store for name in _MLFLOW_REGISTRIES},
        }
    )


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None
