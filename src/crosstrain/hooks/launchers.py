"""Sees into the launchers of ranks: torchrun and `mp.spawn`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from crosstrain.findings.model import own_rank
from crosstrain.hooks.patching import Patches
from crosstrain.hooks.processes import announce_uncaught


def install(patches: Patches) -> None:
    patches.replace("torch.multiprocessing.spawn:_wrap", _watch_spawned)


def meet_in_memory(patches: Patches) -> None:
    """torchrun on one node opens no port, and so cannot disturb a real job."""

    def store(_original: object) -> Callable[..., Any]:
        from torch.distributed import HashStore

        return lambda *args, **kwargs: HashStore()

    patches.replace("torch.distributed.elastic.rendezvous.static_tcp_rendezvous:TCPStore", store)


def _watch_spawned(original: Callable[..., None]) -> Callable[..., None]:
    # `mp.spawn` keeps a child's exception from every hook, and passes its text to the parent.
    @functools.wraps(original)
    def _wrap(function: Callable[..., Any], index: int, *rest: Any) -> None:
        def watched(*args: Any) -> None:
            own_rank[:] = [index]
            try:
                function(*args)
            except Exception as error:
                announce_uncaught(error)
                raise

        original(watched, index, *rest)

    return _wrap
