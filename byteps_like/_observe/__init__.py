"""Watches a running job: stalls, deadlocks, weights that differ, status and the timeline."""
