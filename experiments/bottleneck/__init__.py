"""A fixed context vector against attention: claims 11 to 14."""
