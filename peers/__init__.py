"""Times rowfuse and its peers in one process, by one method. Run `python -m peers --help`."""
