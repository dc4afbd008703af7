"""Orders the sources of metrics, for when several give the same values or the user has listed some."""

from collections.abc import Sequence

from orchestrator.recipes.capture.config import SOURCES
from orchestrator.recipes.capture.readings import HELD_OUT, LOOSE, Label


class Trust:
    """The sources that are read, in the order of trust."""

    def __init__(self, chosen_sources: Sequence[str] | None, preferred: str | None = None) -> None:
        """`chosen_sources` is `metrics.from`. Without it all sources are read, and `preferred` comes first."""
        self.is_set_by_user = chosen_sources is not None
        if chosen_sources is not None:
            self.sources = list(chosen_sources)
        elif preferred:
            self.sources = [preferred, *(source for source in SOURCES if source != preferred)]
        else:
            self.sources = list(SOURCES)

    def rank(self, label: Label) -> tuple[bool, int]:
        """Return a key that sorts the most trusted first. By default, a number in prose ranks below all libraries."""
        is_prose = label.shape == LOOSE and label.phase not in HELD_OUT and not self.is_set_by_user
        place = self.sources.index(label.source) if label.source in self.sources else len(SOURCES)
        return is_prose, place
