"""What runs inside a watched script's processes. It imports torch only after the script has."""
