"""Judges over HTTP: the clients, their wire formats, and a server for any judge."""
