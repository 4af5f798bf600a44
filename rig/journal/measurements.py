"""What the reference runs write down. Like the events, these types are part of the journal's format."""
