"""What runs inside a watched script's processes. Only `hooking` imports torch, once the script has."""
