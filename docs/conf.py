"""The settings of Sphinx, which builds these pages into a site: sphinx-build docs site."""

project = html_title = "samerun"
extensions = ["myst_parser"]
html_theme = "furo"
myst_heading_anchors = 3  # the anchors are GitHub's, so links work in both places
exclude_patterns = ["README.md"]
