"""Each stream's ring of rows, its episodes, and the rows at which an item can start."""
