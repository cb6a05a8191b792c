"""The language server: a run's findings and statistics, on the source as the editor has it."""
