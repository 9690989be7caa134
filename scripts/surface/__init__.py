"""Reads the public surface, and holds it to the record in surface/."""
