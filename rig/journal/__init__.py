"""A run's evidence on disk: its folder, and one append-only journal of events per rank."""
