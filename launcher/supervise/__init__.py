"""Watches a job's processes, and acts when one of them fails."""
