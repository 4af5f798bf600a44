"""The supervision loop is in `base`. Each subclass adapts it to one way of starting ranks."""
