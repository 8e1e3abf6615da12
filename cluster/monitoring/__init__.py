"""What the cluster has done: its totals, its recent history and its events."""
