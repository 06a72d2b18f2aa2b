"""The job, its collectives, its process sets and its elastic state."""
