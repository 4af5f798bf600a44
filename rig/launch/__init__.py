"""One run: starting its ranks, supervising them, and storing the report."""
