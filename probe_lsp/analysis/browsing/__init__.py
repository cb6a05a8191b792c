"""A run laid out for browsing: its modules and calls as a tree, and its statistics over the steps."""
