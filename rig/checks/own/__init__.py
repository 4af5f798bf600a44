"""Users' own checks: their public interface, how they are loaded, and how they are run."""
