"""Tucker and CP fits with missing entries."""
