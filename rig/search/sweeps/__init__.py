"""Many runs under one folder: running or submitting them, and merging their reports."""
