"""What one step is, and the checks of everything that a caller passes in."""
