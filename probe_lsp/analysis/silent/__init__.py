"""The rules for training that is wrong without a NaN, and for the NaN that is coming."""
