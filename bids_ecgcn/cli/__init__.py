"""The command line: options become settings, and errors become one line and an exit code."""
