"""`sweep delete`: works out what would go and what forbids it, and then removes that, from the trackers first."""

import contextlib
import itertools
import json
import math
import os
import re
from collections.abc import Collection, Iterable, Iterator

from orchestrator.core.errors import SpecError, StoreDamaged, SweepError
from orchestrator.core.formatting import format_bytes, format_count, format_params
from orchestrator.core.history import History
from orchestrator.core.records import Definition
from orchestrator.outcomes.sweep_outcome import SweepOutcome, from_history
from orchestrator.spec.settings import Tracking
from orchestrator.store import removal
from orchestrator.store.claim import Claim
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SCRIPT_CHECKPOINT, SCRIPT_SPARES, SweepStore, sweeps_in
from orchestrator.tracking import erasing
from orchestrator.tracking.targets import written_to
from orchestrator.tracking.tracker import PATIENCE_LOCAL, Trackers

MOST_LISTED = 10
WITHOUT_TRACKERS = "With --store-only the trackers are left as they are."


class _Deletion:
    """Making one changes nothing, and raises SpecError where it may not be done."""

    def __init__(self, store: SweepStore, tracking: Tracking, store_only: bool) -> None:
        experiment = store.tracked().get("experiment_name", tracking.experiment)  # an override may have named it
        self.store, self.tracking = store, tracking.model_copy(update={"experiment": experiment})
        self.targets = [] if store_only else written_to(tracking, store)
        self.remarks: list[str] = []
        self._refuse_if_running()
        self._others = [x for x in sweeps_in(store.location) if x.name != store.name]

    def _refuse_if_running(self) -> None:
        if self.store.holder():
            raise SpecError(f"{self.store.name} is running. Pause it first, with `sweep stop`.")

    def _refuse_if_needed(
        self, going: Collection[tuple[str, str]] | None, trials: Collection[str], own: Iterable[Definition] = ()
    ) -> None:
        """`going` holds checkpoints by their trial and name. None is all files. `own` are its trials that stay."""
        # By the path's end, since a store may have moved after the other sweep ran.
        place = re.compile(rf"/{re.escape(self.store.name)}/trials/(\w+)(?:/checkpoints/([\w.-]+))?")
        for user, record in itertools.chain(((self.store.name, x) for x in own), self._other_trials()):
            for trial, checkpoint in place.findall(_with_variables(json.dumps(record.config, ensure_ascii=False))):
                if trial in trials and (going is None or any(x == trial and checkpoint in ("", y) for x, y in going)):
                    raise SpecError(
                        f"The sweep {user} needs the weights of trial {trial} of {self.store.name}. Delete that sweep "
                        "first, or run it on other weights. Nothing was deleted."
                    )

    def _other_trials(self) -> Iterator[tuple[str, Definition]]:
        for other in self._others:
            try:
                yield from ((other.name, record) for record in other.history().members)
            except (StoreDamaged, SpecError):
                self.remarks.append(f"{other.name} cannot be read, so it is unknown whether it needs these weights.")

    def _trackers(self, what: str) -> list[str]:
        return [f"{what} in {target.title} at {target.shown}" for target in self.targets]


class WholeSweep(_Deletion):
    def __init__(self, store: SweepStore, tracking: Tracking, store_only: bool) -> None:
        super().__init__(store, tracking, store_only)
        self.history = self._history()
        self._refuse_if_needed(None, store.files.folders(f"{store.name}/trials"))
        asides = [x.name for x in self._others if re.fullmatch(rf"{re.escape(store.name)}\.\d{{8}}-.*", x.name)]
        self.remarks += [f"What it set aside stays, as sweeps of their own: {', '.join(asides)}"] * bool(asides)

    def _history(self) -> History:
        try:
            return self.store.history()
        except StoreDamaged as error:
            if self.targets:
                raise SpecError(f"{error}\n{WITHOUT_TRACKERS}") from None
            return History()

    @property
    def items(self) -> list[str]:
        best = self.history.runs and from_history(self.store, self.history).best
        own = f"{self.store.address}: {format_count(len(self.history.trials), 'trial')}, {format_bytes(self.store.size())}"
        return [own + f", with its winner {best}" * bool(best), *self._trackers("its runs")]

    def carry_out(self) -> str:
        store, size = self.store, self.store.size()
        self._refuse_if_running()
        claim = Claim(store.files, store.claims)
        try:
            history = self._history()
            if history.count != self.history.count:
                raise SpecError(f"{store.name} has run meanwhile. Nothing was deleted.")
            for target in self.targets if history.runs else ():
                try:
                    erasing.erase(target, store, history, self.tracking.experiment or store.name)
                except SweepError as error:
                    raise SweepError(f"{error}\nThe store is untouched. {WITHOUT_TRACKERS}") from None
            removal.delete_contents(store)
        finally:
            claim.release()
        left = removal.delete_folder(store)
        stay = (
            f" {format_count(len(left), 'file')} that no sweep wrote, such as {left[0]}, stay in its folder."
            if left
            else ""
        )
        return f"Deleted {store.name}, which took {format_bytes(size)}.{stay}"


class OutsideWeights(_Deletion):
    """The weights of the stored trials that a spec's space leaves out. Their scores, logs and other outputs stay."""

    def __init__(self, results: SweepOutcome, tracking: Tracking, store_only: bool) -> None:
        super().__init__(store := results.store, tracking, store_only)
        self.targets = [x for x in self.targets if x.name == "mlflow"]  # the others hold no weights
        history, inside = results.history, {record.id for record in results.records}
        outside = [record for record in history.trials.values() if record.id not in inside]
        self.going = [(record.id, name) for record in outside for name in record.checkpoints]
        own = (
            (x.id, store.trial_folder(x.id, "outputs", y)) for x in outside for y in (SCRIPT_CHECKPOINT, SCRIPT_SPARES)
        )
        self._saves = [x for x in own if history.trials[x[0]].config.get("command") and store.files.list(x[1])]
        self._trials, self._count = [history.trials[x] for x in dict(self.going + self._saves)], history.count
        if self._trials and not inside:
            raise SpecError(
                f"No stored trial lies inside this space, so all weights would go. Give the overrides that they ran "
                f"with, or the folder: {store.address}"
            )
        self._refuse_if_needed(self.going + self._saves, history.trials, results.records)
        if (winner := from_history(store, history).best) in {record.id for record in self._trials}:
            raise SpecError(
                f"Trial {winner} won the latest run, and lies outside this space. Give the spec that it ran with, or "
                f"the folder: {store.address}. If this spec is the one that counts, run it first. Nothing was deleted."
            )

    @property
    def items(self) -> list[str]:
        if not self._trials:
            return []
        folders = [*(self.store.checkpoint(*saved) for saved in self.going), *(folder for _, folder in self._saves)]
        whose = f"{format_count(len(self._trials), 'trial')} outside the ranking of {self.store.name}"
        listed = [f"  {record.id}  {format_params(record.params)}" for record in self._trials[:MOST_LISTED]]
        listed += [f"  … and {len(self._trials) - MOST_LISTED:,} more"] * (len(self._trials) > MOST_LISTED)
        return [
            f"the weights of {whose}: {format_bytes(self.store.size(folders))}",
            *listed,
            *self._trackers("any copies"),
        ]

    def carry_out(self) -> str:
        done = self.items[0]
        self._refuse_if_running()
        if self.store.history().count != self._count:
            raise SpecError(f"{self.store.name} has run meanwhile. Nothing was deleted.")
        with contextlib.closing(Journal(self.store)) as journal:
            for trial, name in self.going:
                journal.drop(trial, name)
            journal.finish()
            for _, folder in self._saves:
                self.store.files.delete(folder)
            trackers = Trackers(self.tracking, self.store, self.targets)
            trackers.start()
            if behind := trackers.finish(journal.count, patience=PATIENCE_LOCAL, backlog=lambda: math.inf):
                raise SweepError(f"Deleted {done}. {behind[0].where} keeps its copies until `sweep sync` succeeds.")
        return f"Deleted {done}."


def _with_variables(text: str) -> str:
    """A value from the environment is stored as its reference, so only this process's own can stand in for it."""
    return re.sub(r"\$\{(?:oc\.)?env:\s*(\w+)[^}]*\}", lambda found: os.environ.get(found[1], found[0]), text)
