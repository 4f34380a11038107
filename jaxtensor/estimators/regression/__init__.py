"""Tucker regression."""
