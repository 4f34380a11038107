"""Formats, contractions, small linear algebra, validation and the iteration driver."""
