"""Build report.html, one file that opens offline, from web/ and a comparison's data."""

import json
from importlib import resources
from string import Template

from plotly.offline import get_plotlyjs

from app.reports.comparison import Comparison
from app.reports.page_data import page_data

# These are joined into one module, so each sees what the others define.
_SCRIPTS = ["report.js", "filter.js", "means.js", "tables.js", "plots.js", "charts.js", "main.js"]


def page(comparison: Comparison, title: str) -> str:
    web = resources.files("app.reports") / "web"

    def read(name: str) -> str:
        return (web / name).read_text(encoding="utf-8")

    data = json.dumps(page_data(comparison, title), separators=(",", ":"), allow_nan=False)
    return Template(read("page.html")).substitute(
        style=read("page.css"),
        # The data holds text that users wrote. With < escaped, it cannot close its <script> tag.
        data=data.replace("<", r"\u003c"),
        plotly=get_plotlyjs(),
        script="\n".join(map(read, _SCRIPTS)),
    )
