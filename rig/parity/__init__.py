"""Compares the traces of two runs, and finds the first module that differs. It imports no torch."""
