"""Runs a job of a fixed size or an elastic one, and acts when a process fails."""
