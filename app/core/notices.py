"""Notices, which are warnings that do not stop a run, such as that a setting has no effect."""

from collections.abc import Callable


class Notices:
    """A list of messages, each of which is kept and shown only once."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self._show: Callable[[str], object] | None = None

    def add(self, *texts: str) -> None:
        for text in texts:
            if text not in self.texts:
                self.texts.append(text)
                if self._show:
                    self._show(text)

    def show_with(self, show: Callable[[str], object]) -> None:
        """Pass the notices so far to a function such as `print`, and later ones as they come."""
        self._show = show
        for text in self.texts:
            show(text)
