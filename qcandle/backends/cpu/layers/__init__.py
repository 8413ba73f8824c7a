"""The layers of a transformer, each of which records jobs in a plan."""
