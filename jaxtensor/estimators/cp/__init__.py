"""CP decompositions."""
