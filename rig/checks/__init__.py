"""From events to findings. Checks run outside the ranks and import no torch."""
