"""The data sources that estimators read."""
