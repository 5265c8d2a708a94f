"""Tells what a user's object is and does, without running it. It imports nothing else of Stoker's."""
