"""What attention maps show, and whether they mean it: claims 21 to 25."""
