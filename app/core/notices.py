"""Notices, which are warnings that do not stop a run, and the setting of the safeguards."""

from collections.abc import Callable

from app.errors import Refusal


class Notices:
    """A list of messages, each of which is kept and shown only once.

    A safeguard is a check for code that would break a promise of the run. It reports through `stop`
    or `warn`, which obey `safeguards`: that is "error", "warn" or "off".
    """

    def __init__(self, safeguards: str = "error") -> None:
        self.texts: list[str] = []
        self._safeguards, self._kinds = safeguards, set[object]()
        self._show: Callable[[str], object] | None = None

    @property
    def safeguards_are_on(self) -> bool:
        """Whether safeguards should look at all. Ask this before a check that takes time."""
        return self._safeguards != "off"

    def add(self, *texts: str) -> None:
        for text in texts:
            if text not in self.texts:
                self.texts.append(text)
                if self._show:
                    self._show(text)

    def warn(self, text: str, kind: object = None) -> None:
        """Add a safeguard's notice, unless one of this `kind` has been added before."""
        if self.safeguards_are_on and (kind is None or kind not in self._kinds):
            self._kinds.add(kind)
            self.add(text)

    def stop(self, text: str, kind: object = None) -> None:
        """End the run for a safeguard. It returns, with a notice, under `safeguards=warn`."""
        if self._safeguards == "error":
            way_out = "" if "safeguards=warn" in text else " To go on anyway, add safeguards=warn."
            raise Refusal(text + way_out)
        self.warn(text, kind)

    def show_with(self, show: Callable[[str], object]) -> None:
        """Pass the notices so far to a function such as `print`, and later ones as they come."""
        self._show = show
        for text in self.texts:
            show(text)
