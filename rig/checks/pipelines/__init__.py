"""The checks of pipeline stages."""
