"""tokwren beside the other libraries that are installed: one process, the same inputs, the same method."""
