"""One timer, and a file for each benchmark."""
