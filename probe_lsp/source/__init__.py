"""From a location in a trace to a range in today's text of the file."""
