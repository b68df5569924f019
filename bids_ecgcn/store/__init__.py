"""What this app writes and reads back: runs, group results and models."""
