"""Records the first steps of an unedited script, or replays such a recording in it."""
