"""Findings and reports, and the forms in which they are shown and stored."""
