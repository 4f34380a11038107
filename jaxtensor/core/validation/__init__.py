"""Conversion and validation of arguments."""
