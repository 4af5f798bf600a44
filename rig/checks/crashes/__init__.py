"""Explains exceptions. An explanation needs both torch's message and a tensor or an event that confirms it."""
