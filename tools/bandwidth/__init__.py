"""Times bulk jobs beside other libraries, and draws them. Run it as `python -m tools.bandwidth`."""
