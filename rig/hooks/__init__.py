"""From torch to events. Hooks issue no collective, draw no random number, change no tensor and keep no model alive."""
