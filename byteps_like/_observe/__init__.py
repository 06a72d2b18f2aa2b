"""Explains long waits: where each thread is, and whether the ranks are deadlocked."""
