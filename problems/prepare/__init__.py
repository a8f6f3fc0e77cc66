"""Making a data set: generating, splitting, decontaminating and planting."""
