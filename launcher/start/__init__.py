"""Starts processes on their hosts, and shows their output."""
