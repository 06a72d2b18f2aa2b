"""Plans by which the ranks share data out, and make the same number of steps."""
