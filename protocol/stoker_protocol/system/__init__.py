"""Linux: the event loop, channels, signals, limits and launchers. It imports nothing else of Stoker's."""
