"""Reads a spec with all the sweeps that it needs, and puts them in the order in which they run."""

from pathlib import Path

from orchestrator.chains.stage import Stage
from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.values import canonical_json, is_within
from orchestrator.outcomes.proxy_sweeps import running_rung
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.spec import loading, reading
from orchestrator.spec.axes import Setting
from orchestrator.spec.document import Document
from orchestrator.spec.merging import Overrides, Source, merge, read_document
from orchestrator.spec.needs import Need
from orchestrator.spec.reading import locate
from orchestrator.spec.reference_syntax import escape
from orchestrator.spec.settings import Settings
from orchestrator.spec.sweep import Spec
from orchestrator.store.sweeps import SweepStore

MAX_SWEEPS = 50
# Overrides of these sections apply to every sweep of the chain, and an inline spec takes them from its parent.
INHERITED_SECTIONS = ("store", "tracking", "resources.priority")


class Chain:
    """A spec and the sweeps that it needs. A spec that needs none is a chain of one stage.

    Attributes:
        stages: Each comes after those that it needs, so the given spec's is the last.
    """

    def __init__(self, source: Source, overrides: Overrides = (), leaders: bool = False) -> None:
        """Read a spec and all that it needs, without building any trial.

        With `leaders`, an unfinished sweep answers other specs' references from its best trial so far. Otherwise it
        answers with placeholder values until it has finished.
        """
        self.stages: list[Stage] = []
        self._leaders = leaders
        self._stage_by_source: dict[str, Stage] = {}
        self._document_by_address: dict[tuple[str, str], Document] = {}
        document = read_document(source, overrides or ())
        self._inherited_overrides = [override for override in document.overrides if _is_inherited(override)]
        self._add(document, ancestors=(document.path,) if document.path else (), override_prefix="")

    @property
    def spec(self) -> Spec:
        """The spec of the last stage, after every stage has been validated.

        Raises one SpecError with the mistakes of all stages. A stage that needs an invalid one cannot be loaded, and is
        skipped.
        """
        problems: list[Problem] = []
        invalid: set[Stage] = set()
        for stage in self.stages:
            if not invalid.isdisjoint(stage.needs.values()):
                invalid.add(stage)
                continue
            try:
                _ = stage.spec, stage.rungs
            except SpecError as error:
                problems += error.problems
                invalid.add(stage)
        if problems:
            raise SpecError(problems)
        return self.stages[-1].spec

    @property
    def results(self) -> SweepOutcome:
        """The stored trials that lie inside the last stage's spec, after every stage has been validated."""
        _ = self.spec
        return self.stages[-1].results

    def stores(self) -> dict[Stage, SweepStore]:
        """Return where each stage is stored, without building any trial.

        One with an invalid name or store is left out. Raises SpecError if another spec's sweep is stored in its place.
        """
        stores = {}
        for stage in self.stages:
            settings = _read_settings(stage.document, only=("name", "recipe", "store"))
            if settings:
                stores[stage] = stage.own_store(settings)
        return stores

    def require_own_sweeps(self) -> None:
        """Raise SpecError if another spec's sweep is stored in the place of any stage's."""
        self.stores()

    def running(self) -> tuple[Stage, SweepStore] | None:
        """Return the last stage that a driver is running now, with its store, or None if none is running.

        While a rung of the stage's `proxy` runs, the store is that rung's.
        """
        for stage, store in reversed(self.stores().items()):
            if not store.ledger.exists():
                continue
            running_store = store if store.holder() else running_rung(store)
            if running_store:
                return stage, running_store
        return None

    def _add(self, document: Document, ancestors: tuple[Path, ...], override_prefix: str) -> Stage:
        """Add a document's stage after the stages that it needs, and return it.

        `ancestors` are the spec files that led to it, by which a cycle is found. `override_prefix` is what the user
        writes before a key to override it in this sweep, such as `needs.proxy.`, and is empty for the chain's last
        sweep.
        """
        needs = {}
        for name, need in document.needs.items():
            needs[name] = self._add_needed(name, need, document, ancestors, f"{override_prefix}needs.{name}.")
        if needs or override_prefix:  # otherwise this is the chain's only sweep
            self._require_unique_name(document)
        stage = Stage(document, needs, self._leaders, override_prefix)
        self.stages.append(stage)
        return stage

    def _require_unique_name(self, document: Document) -> None:
        """Raise SpecError if another sweep of the chain would be stored in the same place."""
        settings = _read_settings(document)
        if not settings:
            return
        first = self._document_by_address.setdefault((settings.store_location, settings.name), document)
        if first is not document:
            raise SpecError(
                f"two sweeps of this chain are named {settings.name}: this one, and that of {first.origin.source}. "
                "Give one another name.",
                document.origin,
            )

    def _add_needed(
        self, name: str, need: Need, parent: Document, ancestors: tuple[Path, ...], override_prefix: str
    ) -> Stage:
        """Return the stage for the entry `name` in the `needs` of `parent`, and add it to the chain if it is new.

        A file that several specs need with the same keys is added once.
        """
        # The sweeps that lead to this one are not in `stages` yet, so they are counted by the prefix.
        depth = override_prefix.count("needs.")
        if len(self.stages) + depth > MAX_SWEEPS:
            raise SpecError(f"a chain may have at most {MAX_SWEEPS} sweeps.", need.origin)
        if not need.path:
            return self._add(self._inline_document(name, need, parent), ancestors, override_prefix)
        path = locate(need.path.value, need.origin.folder)
        if path.is_dir() or path.suffix in (".csv", ".tsv"):
            raise SpecError(f"needs.{name} takes a sweep's spec, which {need.path.value} is not.", need.origin)
        real_path = path.resolve()
        if real_path in ancestors:
            cycle = [*ancestors[ancestors.index(real_path) :], real_path]
            shown = " -> ".join(reading.display(file) for file in cycle)
            raise SpecError(f"needs goes round in a cycle: {shown}.", need.origin)
        source = canonical_json([str(real_path), *(layer.data() for layer in need.layers)])
        if source not in self._stage_by_source:
            document = merge(reading.read_file(path, need.origin), path, [*self._inherited_overrides, *need.layers])
            self._stage_by_source[source] = self._add(document, (*ancestors, real_path), override_prefix)
        return self._stage_by_source[source]

    def _inline_document(self, name: str, need: Need, parent: Document) -> Document:
        """Return the document of a spec that is written inside `needs`, and not in a file of its own.

        By default it is named PARENT-NAME, and has its parent's `store`, `tracking` and priority.
        """
        written, *later_layers = need.layers
        document = merge(written, None, [*self._inherited_overrides, *later_layers])
        if "recipe" not in document.settings:
            raise SpecError(
                f"needs.{name} has no recipe, and is no entry that this spec has. A sweep further up is reached "
                f"through the one that needs it, as in needs.OTHER.needs.{name}.KEY=VALUE.",
                need.origin,
            )
        parent_settings = _read_settings(parent)
        parent_name = parent_settings.name if parent_settings else ""
        document.settings.setdefault("name", Setting(escape(f"{parent_name}-{name}"), need.origin))
        for section in INHERITED_SECTIONS:
            if not any(is_within(key, section) for key in document.settings):
                document.settings |= {
                    key: setting for key, setting in parent.settings.items() if is_within(key, section)
                }
        return document


def _read_settings(document: Document, only: tuple[str, ...] = ()) -> Settings | None:
    """Return a document's sweep-wide settings, or None if they are invalid. `only` limits it to some keys.

    Mistakes are dropped here, since loading the stage reports them.
    """
    settings, _ = loading.read_settings(document.copy(), only)
    return settings


def _is_inherited(override: reading.Node) -> bool:
    return all(is_within(key, INHERITED_SECTIONS) for key in override.value)


def load(source: Source, overrides: Overrides = ()) -> Spec:
    """Return the validated spec, with values from the sweeps that it needs, or placeholders for unfinished ones."""
    return Chain(source, overrides).spec
