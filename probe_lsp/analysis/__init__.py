"""From evidence and records to findings, each computed and worded once."""
