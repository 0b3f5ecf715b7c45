"""The core part: the record of a call and its mask, `attend`, normalizers, statistics and safe arithmetic."""
