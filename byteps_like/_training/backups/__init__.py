"""The format of a backup, and how a job writes and reads one. It knows no framework."""
