"""Read a UTF-8 text file, whatever line ends or byte-order mark its editor gave it."""

from pathlib import Path

from app.errors import Refusal


def read_text(path: Path) -> str:
    """Return the file's text with \\n for line ends, and no byte-order mark or blank last lines."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise Refusal(f"{path} is not UTF-8 text (line {line}). Save it as UTF-8.") from None
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}. Check data.root.") from None
    if "\0" in text:
        raise Refusal(f"{path} is not UTF-8 text (it has zero bytes). Save it as UTF-8.")
    return text.rstrip() + "\n"
