"""The one definition of each statistic: rows → tally → summary."""
