"""Plug-ins for inference engines. An engine is imported only when it loads its own plug-in."""
