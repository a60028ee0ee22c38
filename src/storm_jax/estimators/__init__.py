"""From sums of counts to rates and their uncertainty."""
