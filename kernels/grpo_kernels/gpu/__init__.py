"""What only a GPU uses."""
