"""What attention maps show, and whether they explain the predictions: claims 21 to 25."""
