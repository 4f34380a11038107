"""Result types, checks and formulas that all models share."""
