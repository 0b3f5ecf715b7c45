"""What score, normalize and mix are each for, and what they cost: claims 15 to 20."""
