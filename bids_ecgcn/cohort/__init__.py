"""The one place where scans meet phenotypes: who is analysed, and what is known of them."""
