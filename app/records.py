"""Keeps the former name `app.records.files` working, since code stored with runs imports it."""

import sys

from app.core.system import files

sys.modules["app.records.files"] = files
