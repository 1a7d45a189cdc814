"""report.html: the files of web/ and a comparison's data, in one file that opens offline."""

import json
from importlib import resources
from string import Template

from plotly.offline import get_plotlyjs

from app.reports.comparison import Comparison
from app.reports.page_data import page_data

# They become one module, so each sees what the others define.
_SCRIPTS = ["report.js", "filter.js", "means.js", "tables.js", "plots.js", "charts.js", "main.js"]


def page(comparison: Comparison, title: str) -> str:
    web = resources.files("app.reports") / "web"

    def read(name: str) -> str:
        return (web / name).read_text(encoding="utf-8")

    data = json.dumps(page_data(comparison, title), separators=(",", ":"), allow_nan=False)
    return Template(read("page.html")).substitute(
        style=read("page.css"),
        # All that users wrote is in here, and without a < it cannot end its element.
        data=data.replace("<", r"\u003c"),
        plotly=get_plotlyjs(),
        script="\n".join(map(read, _SCRIPTS)),
    )
