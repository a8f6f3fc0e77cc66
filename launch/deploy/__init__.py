"""A student at work: labelling a table, and handing unsure rows to a judge."""
