"""The stored formats of a run: file names, records, events, and the journal's reader and writer."""
