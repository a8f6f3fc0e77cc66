"""Reading and writing files: text, tables, problems and the user's code."""
