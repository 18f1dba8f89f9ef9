"""`weightpress tune`: compiles, checks and times every candidate, in processes that may crash."""
