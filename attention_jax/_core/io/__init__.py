"""Reading text, writing files, and progress bars. Every part of the package may use these."""
