"""Ways to evaluate the recursion (7) from transitions."""
