"""Under `run`, watches operations only while something is new: code that has not run, a loader, or a change of mode."""

from __future__ import annotations

import threading
from collections import Counter

from crosstrain.findings.sites import Site, user_site
from crosstrain.hooks import novelty, operations, optimizers, samples, switches
from crosstrain.hooks.events import listen
from crosstrain.hooks.patching import Patches

_CLEAN_TURNS = 3


class Vigil:
    def __init__(self) -> None:
        self._may_rest = True
        self._turns_left = _CLEAN_TURNS
        self._has_repaired = self._trains = False
        self._occasions: Counter[Site | None] = Counter()

    def attach(self, patches: Patches) -> None:
        listen(novelty.Entering, self._wake)
        listen(operations.Intervened, self._keep_watching)
        listen(optimizers.Stepped, self._stepped)
        listen(samples.Making, self._making)
        for occasion in (samples.Starting, switches.ModeFlipped):
            listen(occasion, self._take_a_look)
        listen(novelty.Unseen, self._stay)
        # Each change of torch's modes would have its compiler start again.
        listen(switches.Compiling, self._stay)
        switches.install_for_vigil(patches)

    def _stay(self, _event: object) -> None:
        self._may_rest = False
        self._wake()

    def _wake(self, _event: object = None) -> None:
        self._turns_left = _CLEAN_TURNS
        if threading.current_thread() is threading.main_thread():
            operations.rest(False)
            optimizers.quiet.clear()

    def _keep_watching(self, _event: object) -> None:
        self._has_repaired = True
        if site := user_site():
            novelty.keep_fresh(site)
        self._wake()

    def _take_a_look(self, _event: object) -> None:
        """A repair within a library has no block of the user's that would announce it again."""
        self._occasions[site := user_site()] += 1
        if self._has_repaired or self._occasions[site] <= _CLEAN_TURNS:
            self._wake()

    def _stepped(self, _event: object) -> None:
        self._trains = True
        self._count_turn()

    def _making(self, event: samples.Making) -> None:
        if event.is_in_worker or not self._trains:
            self._count_turn()

    def _count_turn(self) -> None:
        self._turns_left -= 1
        if threading.current_thread() is threading.main_thread():
            is_clean = self._may_rest and self._turns_left < 0
            operations.rest(is_clean)
            optimizers.quiet[:] = [True] * is_clean
