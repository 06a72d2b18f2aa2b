"""The commands of `bpsctl`."""
