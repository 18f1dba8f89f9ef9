"""The work of `weightpress tune` (tune.py) and of `weightpress table` (tables.py)."""
