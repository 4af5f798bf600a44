"""The pytest plugin and the assertions."""
