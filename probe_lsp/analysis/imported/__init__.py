"""msprobe's dumps, served as the records that probe would have written."""
