"""The group level. Each analysis has its run, its tables and its section of the page."""
