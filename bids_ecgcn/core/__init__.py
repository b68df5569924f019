"""The types, errors and file format that every other package shares."""
