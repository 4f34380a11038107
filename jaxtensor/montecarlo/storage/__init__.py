"""Studies stored in a directory."""
