"""Runs an unedited script under the checks: `command` for `rig watch`, and `block` for `with rig.watch()`."""
