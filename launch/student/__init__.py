"""A trained student: what it knows of its task, and its answers."""
