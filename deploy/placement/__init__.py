"""How many replicas each pool has, and what each gets of a machine."""
