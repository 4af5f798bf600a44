"""Starts ranks, stands outside them, and has their evidence judged. Only the fork server's process imports torch."""
