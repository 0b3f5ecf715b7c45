"""Files, text and its tokens, progress bars and the user's cache. Every wing may use these."""
