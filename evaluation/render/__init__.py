"""Results for people: in a terminal, as a page and as a model card."""
