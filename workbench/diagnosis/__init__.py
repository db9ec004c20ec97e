"""The doctor: why a setup is slow, from a run or from a pasted log."""
