"""Puts a job together: its environment, its scheduler, and which process runs on which host."""
