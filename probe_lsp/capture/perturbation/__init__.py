"""Running a step again on the side, to find where it loses precision. Imported only by a run that asks for it."""
