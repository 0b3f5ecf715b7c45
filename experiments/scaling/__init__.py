"""Where removing 1/√d starts to hurt, and why: claims 1 to 10."""
