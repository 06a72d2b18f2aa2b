"""Runs the scripts in one process, since TensorFlow is slow to start. The last ends eager mode."""

import importlib

for script in ("tape", "fit", "session"):
    importlib.import_module(script)
