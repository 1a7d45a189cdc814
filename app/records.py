"""The former name of a module, which the code stored with runs still imports."""

import sys

from app.core.system import files

sys.modules["app.records.files"] = files
