"""The settings, and the variables of other launchers."""
