"""Measures what each format costs a real model. Run it as `python tools/quality`."""
