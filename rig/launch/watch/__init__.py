"""Supervises a script that knows nothing of the rig."""
