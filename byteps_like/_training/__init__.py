"""The parts of training that are the same in all frameworks."""
