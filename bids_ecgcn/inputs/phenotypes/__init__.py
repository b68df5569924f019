"""The tables in which users describe their participants."""
