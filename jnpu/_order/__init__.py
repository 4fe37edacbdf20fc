"""Orders of addition, and the executor that follows them."""
