"""A report's page in headless Chromium, used as a person would."""

import json
import os
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--window-size=1280,900",
    # Chromium would call its maker. The page's own requests are logged before they get this far.
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
_ROWS = """
const texts = (row) => [...row.cells].map((cell) => cell.textContent);
const [header, ...rows] = [...arguments[0].rows].map(texts);
return rows.map((row) => Object.fromEntries(row.map((cell, place) => [header[place], cell])));
"""
_CHARTS = """
return [...arguments[0].children].map(({children: [title, plot]}) => [title.innerText, plot.data]);
"""
_HOVER = """
Plotly.Fx.hover(arguments[0], [{curveNumber: arguments[0].data.length - 1, pointNumber: 0}]);
"""
_TOO_WIDE = """
const boxes = [document.documentElement, ...document.querySelectorAll(".scroll, th, td")];
return boxes.filter((box) => box.scrollWidth > box.clientWidth).map((box) => box.tagName);
"""


@contextmanager
def chromium():
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        reason = "needs Debian's chromium and chromium-driver"
        (pytest.fail if os.environ.get("SAMERUN_REQUIRE_BROWSER") else pytest.skip)(reason)
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    for flag in _FLAGS + ["--no-sandbox"] * (os.geteuid() == 0):  # it has none for root
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


class Page:
    def __init__(self, browser, folder):
        self.browser, self.address = browser, (folder / "report.html").as_uri()
        browser.get_log("performance")  # of the page before
        browser.get(self.address)
        self.settle()

    def find(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def settle(self):
        def is_drawn(browser):
            assert not (logged := browser.get_log("browser")), logged
            return self.find("body").get_dom_attribute("aria-busy") == "false"

        WebDriverWait(self.browser, 120, poll_frequency=0.2).until(is_drawn)

    def click(self, selector):
        self._click(self.find(selector))

    def sort(self, title, table="jobs"):
        buttons = self.browser.find_elements(By.CSS_SELECTOR, f"#{table} th button")
        self._click(next(b for b in buttons if b.get_property("textContent") == title))

    def choose(self, menu, option):
        Select(self.find(f"#{menu}")).select_by_visible_text(option)
        self.settle()

    def filter(self, words):
        self.find("#filter").send_keys(Keys.CONTROL, "a", Keys.NULL, Keys.DELETE, words)
        self.settle()

    def rows(self, table="jobs"):
        return self.browser.execute_script(_ROWS, self.find(f"#{table}"))

    def folders(self):
        """Of the jobs in the table, from the top."""
        script = "return [...document.querySelectorAll('#jobs tbody tr')].map((row) => row.title)"
        return self.browser.execute_script(script)

    def charts(self, section):
        """The traces that plotly has drawn, by the title of their chart."""
        return dict(self.browser.execute_script(_CHARTS, self.find(f"#{section}")))

    def hover(self, plot):
        """The label that appears over the first point of a chart's last trace."""
        self.browser.execute_script(_HOVER, self.find(plot))
        label = WebDriverWait(self.browser, 120).until(lambda _: self.find(f"{plot} .hovertext"))
        return label.get_property("textContent")

    def check(self):
        """Nothing was logged to the console, fetched or cut off."""
        self.settle()
        events = [json.loads(e["message"])["message"] for e in self.browser.get_log("performance")]
        asked = [e["params"] for e in events if e["method"] == "Network.requestWillBeSent"]
        addresses = [
            each["request"]["url"] for each in asked if each["documentURL"] == self.address
        ]
        assert [each for each in addresses if not each.startswith("data:")] == [self.address]
        assert self.browser.execute_script(_TOO_WIDE) == []

    def _click(self, element):
        # Selenium would scroll it just beneath the bar of controls.
        self.browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
        element.click()
        self.settle()
