"""The participant level: plan the jobs, process each run, and score people."""
