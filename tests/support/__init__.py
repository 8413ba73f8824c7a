"""What the tests share: independent references, and files that none of qcandle's code wrote."""
