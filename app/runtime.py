"""Keeps two former module names working, since users' configs and stored code still use them."""

import sys

from app.core.system import machine
from app.launch import imports

sys.modules["app.runtime.imports"] = imports
sys.modules["app.runtime.machine"] = machine
