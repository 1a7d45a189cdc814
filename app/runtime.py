"""Former names of two modules, which users' configs and the code stored with runs still import."""

import sys

from app.core.system import machine
from app.launch import imports

sys.modules["app.runtime.imports"] = imports
sys.modules["app.runtime.machine"] = machine
