"""The folder that `rig watch` puts on PYTHONPATH. It must hold nothing that could shadow a user's module."""
