"""Runs a Python function as a job, for `byteps_like.run`."""
