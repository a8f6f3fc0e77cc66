"""Wires a run together: the settings file, the command line and the bundled recipes."""
