"""One run, seen from outside its ranks. `execute` is the life cycle, and a `Backend` starts the ranks."""
