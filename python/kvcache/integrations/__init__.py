"""Plug-ins for inference engines. Only an engine that loads its plug-in is ever imported."""
