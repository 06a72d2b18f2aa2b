"""Measures this project beside its peers. `make bench` runs it."""
