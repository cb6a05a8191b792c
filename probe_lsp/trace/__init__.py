"""The trace format: record types, and how they are written and read."""
