"""Child processes: starting them, exchanging messages with them, and detecting and replacing failed ones."""
