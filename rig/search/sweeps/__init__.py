"""Many runs under one folder: their manifest, running them, and merging their reports."""
